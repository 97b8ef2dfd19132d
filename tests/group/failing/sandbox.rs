//! Systems that answer fewer of our questions about sockets than Linux does. A seccomp filter on the
//! rank's own process stands in for them.
#![allow(unsafe_code)]

use crate::harness::{MOMENT, assert_same, assert_verdict, processes};
use crate::support::{await_cue, cue, kill_self, meet};
use allhands::{ErrorKind, Transport};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use std::{mem::offset_of, os::fd::BorrowedFd, thread, time::Duration};

/// Makes the system call `number` fail on this thread and those that it starts. With a `request`, it
/// fails only if that is its second argument.
fn refuse(number: libc::c_long, request: Option<u32>) {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let skip_unless = |value: u32, steps: u8| step(BPF_JMP | BPF_JEQ | BPF_K, value, steps);
    let mut program = [
        load(offset_of!(libc::seccomp_data, nr)),
        skip_unless(number as u32, 3),
        load(offset_of!(libc::seccomp_data, args) + size_of::<u64>()),
        skip_unless(request.unwrap_or(0), request.is_some().into()),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOTTY as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // SAFETY: the filter points to its program, which the kernel copies.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter), 0);
    }
}

/// gVisor has neither of the ioctls that give the length of a TCP socket's send queue.
fn refuse_queue_lengths() {
    refuse(libc::SYS_ioctl, Some(libc::SIOCOUTQNSD as u32));
    refuse(libc::SYS_ioctl, Some(libc::TIOCOUTQ as u32));
}

/// Makes this process's sockets discard their unsent bytes when they close, as they do in a sandbox
/// whose network stack ends with the process.
fn lose_unsent_bytes_at_exit() {
    for number in 0..1024 {
        // SAFETY: the number is used only to set an option, which fails unless it is an open socket.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let _ = rustix::net::sockopt::set_socket_linger(descriptor, Some(Duration::ZERO));
    }
}

#[test]
fn a_rank_may_exit_after_its_last_call_although_its_kernel_cannot_say_what_was_sent() {
    for drops_the_group in [true, false] {
        processes(2, &[], |rank| {
            refuse_queue_lengths();
            let builder = rank.builder().transport(Transport::Tcp);
            let mut group = builder.blocking().connect(rank.store()).unwrap();
            // The sender's kernel takes this much at once, and the receiver's does not.
            let expected = Vec::from_iter(0..100_000_u32);
            meet(&rank, "formed");
            if rank.rank() == 1 {
                thread::sleep(MOMENT * 2);
                let mut values = vec![0; expected.len()];
                group.broadcast(&mut values, 0).unwrap();
                return assert_same(&values, &expected, "the broadcast");
            }
            lose_unsent_bytes_at_exit();
            group.broadcast(&mut expected.clone(), 0).unwrap();
            if drops_the_group {
                drop(group);
            }
            std::process::exit(0);
        });
    }
}

#[test]
fn a_forked_child_lets_go_of_our_sockets_although_they_have_no_inodes() {
    processes(2, &[1], |rank| {
        // On macOS this call gives every TCP socket the inode 0, which says as little as a failure.
        refuse(libc::SYS_fstat, None);
        let mut group = rank.connect_blocking().unwrap();
        meet(&rank, "formed");
        if rank.rank() == 0 {
            let result = group.barrier();
            cue(&rank, "failed");
            return drop(assert_verdict(result, ErrorKind::Exited, &[1]));
        }
        // SAFETY: the child only waits for a file, and exits.
        if unsafe { libc::fork() } == 0 {
            await_cue(&rank, "failed");
            // SAFETY: this ends the process at once.
            unsafe { libc::_exit(0) };
        }
        kill_self();
    });
}
