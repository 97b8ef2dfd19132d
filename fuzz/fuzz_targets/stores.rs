//! What stores and their clients send. The first byte picks the parser.
#![no_main]

use allhands::rendezvous::fuzzing::*;

const PARSERS: &[fn(&[u8])] = &[url, key, torch_reply, http_request, http_reply];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&choice, rest)) = bytes.split_first() {
        PARSERS[usize::from(choice) % PARSERS.len()](rest);
    }
});
