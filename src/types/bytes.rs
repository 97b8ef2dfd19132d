//! A call's buffers, as bytes.

use std::ops::{Deref, DerefMut, Index, IndexMut, Range};

/// One buffer, or a list of them that counts as if they lay end to end.
#[derive(Debug)]
pub(crate) enum Bytes<B> {
    Whole(B),
    /// Each with the offset of its end.
    List(Vec<(usize, B)>),
}

pub(crate) type Source<'a> = Bytes<&'a [u8]>;
pub(crate) type Target<'a> = Bytes<&'a mut [u8]>;

impl<B: Deref<Target = [u8]>> Bytes<B> {
    pub fn list(buffers: impl IntoIterator<Item = B>) -> Self {
        let mut end = 0_usize;
        let place = |buffer: B| {
            end = end.saturating_add(buffer.len());
            (end, buffer)
        };
        Self::List(buffers.into_iter().map(place).collect())
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Whole(buffer) => buffer.len(),
            Self::List(list) => list.last().map_or(0, |last| last.0),
        }
    }

    #[inline]
    pub fn is_list(&self) -> bool {
        matches!(self, Self::List(_))
    }

    pub fn buffers(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let (whole, list) = match self {
            Self::Whole(buffer) => (Some(&**buffer), &[][..]),
            Self::List(list) => (None, &list[..]),
        };
        whole.into_iter().chain(list.iter().map(|(_, buffer)| &**buffer))
    }

    /// As much of `range` as lies in one buffer.
    #[inline]
    pub fn front(&self, range: Range<usize>) -> &[u8] {
        match self {
            Self::Whole(buffer) => &buffer[range],
            Self::List(list) => locate(list, range).map_or(&[], |(at, range)| &list[at].1[range]),
        }
    }

    #[inline]
    pub fn front_mut(&mut self, range: Range<usize>) -> &mut [u8]
    where
        B: DerefMut,
    {
        match self {
            Self::Whole(buffer) => &mut buffer[range],
            Self::List(list) => {
                locate(list, range).map_or(&mut [], |(at, range)| &mut list[at].1[range])
            }
        }
    }
}

fn locate<B: Deref<Target = [u8]>>(
    list: &[(usize, B)],
    range: Range<usize>,
) -> Option<(usize, Range<usize>)> {
    let at = list.partition_point(|&(end, _)| end <= range.start);
    let (end, buffer) = list.get(at)?;
    let start = end - buffer.len();
    Some((at, range.start - start..range.end.min(*end) - start))
}

/// The range must lie in one buffer.
impl<B: Deref<Target = [u8]>> Index<Range<usize>> for Bytes<B> {
    type Output = [u8];

    #[inline]
    fn index(&self, range: Range<usize>) -> &[u8] {
        &self.front(range.clone())[..range.len()]
    }
}

impl<B: DerefMut<Target = [u8]>> IndexMut<Range<usize>> for Bytes<B> {
    #[inline]
    fn index_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.front_mut(range.clone())[..range.len()]
    }
}
