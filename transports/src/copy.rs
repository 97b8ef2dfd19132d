//! Copies between buffers whose places are not ours to choose.

/// AMD's Zen 3 and 4 run `rep movsb` over ten times slower when the target lies less than this far
/// past the source, modulo a page. A long `Vec` starts 16 bytes into a page, so that is common.
const ALIASED: usize = 32;
const PAGE: usize = 4096;
/// glibc uses that instruction only for copies longer than this.
const SHORT: usize = 2048;

/// Like `copy_from_slice`, at full speed wherever the slices lie.
#[inline]
pub fn copy(to: &mut [u8], from: &[u8]) {
    let distance = to.as_ptr().addr().wrapping_sub(from.as_ptr().addr()) % PAGE;
    if from.len() > SHORT && (1..ALIASED).contains(&distance) {
        copy_in_pieces(to, from);
    } else {
        to.copy_from_slice(from);
    }
}

#[inline(never)]
fn copy_in_pieces(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    to.chunks_mut(SHORT).zip(from.chunks(SHORT)).for_each(|(to, from)| to.copy_from_slice(from));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_distance_and_length_copies_exactly() {
        for distance in [0, 1, 16, ALIASED, PAGE - 16] {
            for length in [0, SHORT, SHORT + 1, 3 * SHORT + 5] {
                let mut memory: Vec<u8> = (0..5 * PAGE).map(|at| (at % 251) as u8).collect();
                let mut expected = memory.clone();
                expected.copy_within(..length, 2 * PAGE + distance);
                let (from, to) = memory.split_at_mut(2 * PAGE + distance);
                copy(&mut to[..length], &from[..length]);
                assert!(memory == expected, "{length} bytes at a distance of {distance}");
            }
        }
    }
}
