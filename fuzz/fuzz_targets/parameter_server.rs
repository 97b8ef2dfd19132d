//! The parameter server's messages and checkpoints. The first byte picks the parser.
#![no_main]

use allhands::parameter_server::fuzzing::*;

const PARSERS: &[fn(&[u8])] = &[requests, reply, manifest, tensors];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&choice, rest)) = bytes.split_first() {
        PARSERS[usize::from(choice) % PARSERS.len()](rest);
    }
});
