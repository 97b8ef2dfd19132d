//! Tests of the `allhands` binary, run as a user would run it.

mod bench;
mod elastic;
mod harness;
mod launchers;
mod nodes;
mod run;
