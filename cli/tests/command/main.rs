//! Tests of the `allhands` binary, run as a user would run it.

mod bench;
mod elastic;
mod harness;
mod launchers;
mod links;
mod nodes;
mod run;
mod status;
#[path = "../../../tests/support/mod.rs"]
mod support;
