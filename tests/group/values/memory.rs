//! Calls that cannot get the memory that they need.

use crate::harness::{Member, assert_says, assert_verdict};
use crate::support::{meet, memory};
use allhands::{
    ErrorKind, Op, Result, Transport,
    internal::{Algorithm, Tuning},
    testing::Ranks,
};
use rustix::process::{Resource, Rlimit, setrlimit};

/// More than an allocator holds in reserve.
const LONG: usize = 256 << 20;

#[test]
fn a_rank_with_no_memory_fails_the_call_everywhere() {
    type Call = fn(&mut Member, &mut [u8], &mut [bool]) -> Result<()>;
    let calls: [Call; 6] = [
        |group, bytes, _| call!(group.allgather(bytes)).map(drop),
        |group, bytes, _| call!(group.allgatherv(bytes)).map(drop),
        |group, bytes, _| {
            call!(group.gather(bytes, 0))?;
            call!(group.barrier())
        },
        |group, _, flags| call!(group.broadcast(flags, 0)),
        // In one shot, the other rank's whole buffer lands in the scratch.
        |group, bytes, _| call!(group.allreduce(bytes, Op::Sum)),
        |group, bytes, _| call!(group.broadcast_value(Some(&Zeroes(bytes)), 0)).map(drop),
    ];
    Ranks::new(2).processes(|rank| {
        let (mut bytes, mut flags) = (vec![0; LONG], vec![false; LONG]);
        for (case, call) in calls.iter().enumerate() {
            let tuning = Tuning { algorithm: Some(Algorithm::OneShot), ..Tuning::default() };
            let builder = rank.builder().transport(Transport::Tcp).tuning(tuning);
            let mut group = Member::built(builder, &rank);
            meet(&rank, &format!("formed-{case}"));
            let room = (memory("/proc/self/status", "VmSize") + LONG / 2) as u64;
            let limit =
                |current| setrlimit(Resource::As, Rlimit { current, maximum: None }).unwrap();
            limit((rank.rank() == 0).then_some(room));
            let result = call(&mut group, &mut bytes, &mut flags);
            limit(None);
            assert_says(&assert_verdict(result, ErrorKind::System, &[0]), &["no memory"]);
        }
    });
}

/// A long value that owns no memory.
struct Zeroes<'a>(&'a [u8]);

impl serde::Serialize for Zeroes<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl<'de> serde::Deserialize<'de> for Zeroes<'_> {
    fn deserialize<D: serde::Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Ok(Self(&[]))
    }
}
