//! The `ebbflow` command.

fn main() -> std::process::ExitCode {
    ebbflow_cli::run(std::env::args_os()).into()
}
