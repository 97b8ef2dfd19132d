//! The `allhands` command.

fn main() -> std::process::ExitCode {
    allhands_cli::main(Vec::new(), std::env::args_os().skip(1).collect())
}
