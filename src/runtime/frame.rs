//! Control messages: a little-endian u32 length, then the value in postcard's format.

use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, ErrorKind};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Holds the roster of the largest group many times over.
const LIMIT: u32 = 64 << 20;

pub(crate) fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(value, vec![0; 4]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

pub(crate) async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> io::Result<()> {
    stream.write_all(&encode(value)?).await
}

/// Not cancel safe. Memory grows with the bytes that arrive, not with the length that is claimed.
pub(crate) async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let length = stream.read_u32_le().await?;
    if length > LIMIT {
        return Err(io::Error::new(
            ErrorKind::InvalidData,
            "a message is over the limit of 64 MiB",
        ));
    }
    let mut body = Vec::with_capacity(length.min(1 << 16) as usize);
    if stream.take(length.into()).read_to_end(&mut body).await? < length as usize {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    decode(&body)
}
