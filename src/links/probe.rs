//! Measuring one link, from both of its ends.

use super::Link;
use crate::runtime::{Endpoint, ServiceId, frame, roster::Roster};
use allhands_transports::{Connection, tcp};
use serde::{Deserialize, Serialize};
use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc::UnboundedSender,
    time::{timeout, timeout_at},
};

/// For a dial, or for the first byte of a stream. It outlasts the loss of a SYN.
const PATIENCE: Duration = Duration::from_secs(2);
const PINGS: usize = 100;
const CHUNK: usize = 256 << 10;

/// What a connection is for. Every frame of a test is short, and so passes where large packets do not.
#[derive(Serialize, Deserialize)]
enum Purpose {
    /// To take rank 0's orders.
    Duty,
    Echo,
    /// The listener reads for so long, and says at what rate.
    Sink(Duration),
    Source,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Test(usize, Duration),
    Dismiss,
}

pub(super) struct Prober {
    pub endpoint: Arc<Endpoint>,
    pub roster: Arc<Roster>,
    pub service: ServiceId,
    pub rank: usize,
}

impl Prober {
    /// More than any test takes.
    pub fn longest(time: Duration) -> Duration {
        10 * PATIENCE + 4 * time
    }

    /// Plays the far end of tests, and hands on the ranks that report for duty.
    pub async fn serve(self: Arc<Self>, recruits: UnboundedSender<(usize, Connection)>) {
        let mut incoming = self.endpoint.tcp.open(self.service);
        loop {
            let ((rank, mut stream), recruits) = (incoming.next().await, recruits.clone());
            tokio::spawn(async move {
                match frame::read(&mut stream).await? {
                    Purpose::Duty => drop(recruits.send((rank, stream))),
                    Purpose::Echo => loop {
                        let byte = stream.read_u8().await?;
                        stream.write_u8(byte).await?;
                    },
                    Purpose::Sink(time) => {
                        let rate = drain(&mut stream, time).await?;
                        frame::write(&mut stream, &rate).await?;
                        // To close with bytes unread would reset the connection under the report.
                        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
                    }
                    Purpose::Source => flood(&mut stream).await?,
                }
                io::Result::Ok(())
            });
        }
    }

    pub async fn obey(&self) -> Result<(), String> {
        let mut line = self.open(0, Purpose::Duty, super::REPORTING).await?;
        while let Order::Test(far, time) = frame::read(&mut line).await.map_err(text)? {
            frame::write(&mut line, &self.test(far, time).await).await.map_err(text)?;
        }
        Ok(())
    }

    async fn open(
        &self,
        far: usize,
        purpose: Purpose,
        patience: Duration,
    ) -> Result<Connection, String> {
        let contact = &self.roster.members.get(far).ok_or("there is no such rank")?.contact;
        let dialled =
            self.endpoint.dial(contact, self.service, self.rank, Instant::now() + patience);
        let mut stream = Box::pin(dialled).await.map_err(text)?;
        // What is still queued on a slow link must not hold up the next test.
        tcp::reset_on_close(&stream);
        frame::write(&mut stream, &purpose).await.map_err(text).map(|()| stream)
    }

    pub async fn test(&self, far: usize, time: Duration) -> Link {
        let ranks = [self.rank, far];
        let measured = async {
            let latency =
                ping(self.open(far, Purpose::Echo, PATIENCE).await?, time).await.map_err(text)?;
            let (mut reader, mut writer) =
                self.open(far, Purpose::Sink(time), PATIENCE).await?.into_split();
            let out = tokio::select! {
                rate = timeout(2 * PATIENCE + time, frame::read::<f64>(&mut reader)) => rate.unwrap_or(Ok(0.0)),
                ended = flood(&mut writer) => ended.map(|()| 0.0),
            };
            drop((reader, writer));
            let back = drain(&mut self.open(far, Purpose::Source, PATIENCE).await?, time).await;
            Ok(Link::measured(ranks, latency, [out.map_err(text)?, back.map_err(text)?]))
        };
        measured.await.unwrap_or_else(|cause| Link::dead(ranks, cause))
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

/// Half the median round trip.
async fn ping(mut stream: Connection, time: Duration) -> io::Result<Duration> {
    let (mut trips, end) = (Vec::new(), Instant::now() + time / 2);
    while trips.len() < 3 || trips.len() < PINGS && Instant::now() < end {
        let began = Instant::now();
        stream.write_u8(0).await?;
        timeout(PATIENCE, stream.read_u8()).await??;
        trips.push(began.elapsed());
    }
    trips.sort_unstable();
    Ok(trips[trips.len() / 2] / 2)
}

async fn flood(stream: &mut (impl AsyncWriteExt + Unpin)) -> io::Result<()> {
    let chunk = vec![0; CHUNK];
    loop {
        stream.write_all(&chunk).await?;
        tokio::task::yield_now().await;
    }
}

/// Bytes a second, or zero if none come. The first third of the `time` is TCP's to find the rate.
async fn drain(stream: &mut Connection, time: Duration) -> io::Result<f64> {
    let mut chunk = vec![0; CHUNK];
    let mut read_until = async |end: Instant, least: usize| {
        let mut bytes = 0;
        while bytes < least && Instant::now() < end {
            match timeout_at(end.into(), stream.read(&mut chunk)).await {
                Ok(Ok(0)) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
                Ok(count) => bytes += count?,
                Err(_) => break,
            }
        }
        Ok(bytes)
    };
    if read_until(Instant::now() + PATIENCE, 1).await? == 0 {
        return Ok(0.0);
    }
    read_until(Instant::now() + time / 3, usize::MAX).await?;
    let began = Instant::now();
    let bytes = read_until(began + time * 2 / 3, usize::MAX).await?;
    // Something came, so the link is slow and not blocked.
    Ok(bytes.max(1) as f64 / began.elapsed().as_secs_f64())
}
