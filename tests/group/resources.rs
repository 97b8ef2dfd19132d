//! What calls cost in allocations, memory and processor time.
#![allow(unsafe_code)]

use crate::harness::{FOUR, Member, Placement, drive, on_each, processes};
use crate::support::{limit_descriptors, meet, memory, processor_time, shared_mappings};
use allhands::{Op, Transport, bf16, testing::Ranks};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    thread,
    time::Duration,
};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: everything is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Makes each call that must not allocate a few times, and checks all but the first rounds.
macro_rules! assert_no_allocations {
    ($group:ident $(.$await:tt)?) => {
        let (rank, size) = ($group.rank(), $group.size());
        for length in [1, 1_000, 100_000] {
            let (mut part, mut other) = (vec![0f32; length], vec![0f32; length]);
            let (mut whole, mut turned) = (vec![0f32; length * size], vec![0f32; length * size]);
            let (mut halves, counts) = (vec![bf16::ZERO; length], vec![length; size]);
            for round in 0..2 * size {
                macro_rules! counted {
                    ($call:expr) => {
                        // Each rank is late in turn, so that waiting is covered too.
                        thread::sleep(Duration::from_millis(u64::from(round % size == rank)));
                        let before = ALLOCATIONS.get();
                        $call$(.$await)?.unwrap();
                        let (made, call) = (ALLOCATIONS.get() - before, stringify!($call));
                        assert!(made == 0 || round < size, "{made} in {call} of {length}");
                    };
                }
                counted!($group.allreduce(&mut whole, Op::Sum));
                counted!($group.allreduce(&mut halves, Op::Mean));
                counted!($group.allreduce_into(&part, &mut other, Op::Max));
                counted!($group.allreduce_one(1f32, Op::Sum));
                counted!($group.reduce(&mut part, Op::Sum, 1));
                counted!($group.reduce_scatter(&whole, &mut part, Op::Sum));
                counted!($group.allgather_into(&part, &mut whole));
                counted!($group.allgatherv_into(&part, &mut whole, &counts));
                counted!($group.gather_into(&part, &mut whole, 1));
                counted!($group.scatter(&whole, &mut part, 1));
                counted!($group.alltoall(&whole, &mut turned));
                counted!($group.alltoallv_into(&whole, &counts, &mut turned, &counts));
                counted!($group.broadcast(&mut whole, 1));
                counted!($group.barrier());
            }
        }
    };
}

#[test]
fn in_place_and_into_calls_allocate_nothing_once_warm() {
    on_each([Placement::Tcp(2), Placement::Shared(2)].into_iter().chain(FOUR), |group, _| {
        match group {
            Member::Async(group) => drive(async {
                assert_no_allocations!(group.await);
            }),
            Member::Blocking(group) => {
                assert_no_allocations!(group);
            }
        }
    });
}

#[test]
fn a_1_gib_allreduce_needs_at_most_16_mib_more() {
    for transport in [Transport::Tcp, Transport::Auto] {
        // The ranks wait for each other thousands of times, and on a crowded machine for a core too.
        Ranks::new(2).deadline(Duration::from_secs(400)).processes(|rank| {
            let mut values = [1u32; 1 << 10].repeat(1 << 18);
            let before = memory("/proc/self/status", "VmRSS");
            let mut group = Member::built(rank.builder().transport(transport), &rank);
            call!(group.allreduce(&mut values, Op::Sum)).unwrap();
            let extra = memory("/proc/self/status", "VmHWM") - before;
            assert!(extra <= 16 << 20, "{extra} bytes over {transport:?}");
            assert!(values.chunks(1 << 10).all(|sums| sums == [2; 1 << 10]));
        });
    }
}

#[test]
fn shared_memory_stays_under_8_mib_a_rank() {
    for size in [2, 7, 64] {
        Ranks::new(size).processes(|rank| {
            limit_descriptors(None);
            let mut group = Member::built(rank.builder().transport(Transport::Auto), &rank);
            call!(group.allreduce(&mut vec![1u8; 10 << 20], Op::Sum)).unwrap();
            let (me, bytes) = (rank.rank(), vec![0u8; 1 << 20]);
            call!(group.send_recv(&bytes, (me + 1) % size, (me + size - 1) % size, 0)).unwrap();
            // The ranks of a host all map the same memory.
            let each = shared_mappings().iter().sum::<usize>() / size;
            assert!(0 < each && each < 8 << 20, "{each} bytes a rank");
        });
    }
}

#[test]
fn a_waiting_rank_uses_under_2_percent_of_a_core() {
    const WAIT: Duration = Duration::from_secs(2);
    processes(3, &[], |rank| {
        let mut group = Member::of(&rank);
        group.assert_works();
        meet(&rank, "warm");
        let before = processor_time();
        if rank.rank() == 2 {
            thread::sleep(WAIT);
        }
        call!(group.barrier()).unwrap();
        let used = processor_time().saturating_sub(before);
        assert!(used < WAIT / 50, "{used:?}");
    });
}

#[test]
fn ranks_that_run_out_of_descriptors_as_all_send_to_all_say_so() {
    Ranks::new(24).processes(|rank| {
        let mut group = Member::built(rank.builder().transport(Transport::Tcp), &rank);
        meet(&rank, "formed");
        limit_descriptors(Some(crate::harness::holdings()[0] as u64 + 10));
        let sent = (0..24).try_for_each(|to| call!(group.send(&[0u8], to, 0)));
        let error = crate::harness::failure(sent.and_then(|()| call!(group.barrier())));
        limit_descriptors(None);
        assert!(
            error.kind() == allhands::ErrorKind::System && error.to_string().contains("ulimit -n")
        );
        meet(&rank, "done");
    });
}
