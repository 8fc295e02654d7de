//! `ebbflow run --preload`: becomes a command, with the preload library in every process under it.

use crate::{BAD_INPUT, Failure};
use ebbflow::Config;
use ebbflow::trace::Trace;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

/// These have JAX and TensorFlow ask the driver for each block, and not for most of the device at once.
const FRAMEWORKS: [(&str, &str); 3] = [
    ("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"),
    ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    ("TF_GPU_ALLOCATOR", "cuda_malloc_async"),
];
const CANNOT_RUN: u8 = 126;
const NO_SUCH_COMMAND: u8 = 127;

#[derive(clap::Args)]
#[command(after_help = "Exit status: the command's; 2 bad input, 126 the command cannot be run, 127 no such command.")]
pub struct Options {
    /// Serve the CUDA driver's allocations from the pool
    #[arg(long)]
    preload: bool,
    /// The most a process holds on a device, such as 16GiB or 80%
    #[arg(long, value_name = "SIZE")]
    limit: Option<String>,
    /// The most host memory to use for what does not fit
    #[arg(long, value_name = "SIZE|auto")]
    overflow: Option<String>,
    /// Write the requests to this file, for `ebbflow report`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

fn bad(message: impl Into<String>) -> Failure {
    Failure(BAD_INPUT, message.into())
}

/// Returns only if the command could not be run.
pub fn run(options: &Options) -> Result<(), Failure> {
    if !options.preload {
        return Err(bad("without --preload, run needs the Python package: python -m ebbflow run"));
    }
    let Some((program, arguments)) = options.command.split_first() else {
        return Err(bad("name a command, as in: ebbflow run --preload -- ./train"));
    };
    if program.as_bytes().starts_with(b"-") {
        return Err(bad(format!("no option {program:?}")));
    }
    let (libraries, settings) = (libraries()?, settings(options)?);
    options.record.iter().try_for_each(|record| clear(record, &options.command))?;

    let mut command = process::Command::new(program);
    command.args(arguments).env("LD_PRELOAD", libraries);
    command.envs((!settings.is_empty()).then_some(("EBBFLOW_CONF", settings)));
    command.envs(FRAMEWORKS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    Err(match command.exec() {
        error if error.kind() == ErrorKind::NotFound => {
            Failure(NO_SUCH_COMMAND, format!("{program:?}: no such command"))
        }
        error => Failure(CANNOT_RUN, format!("{program:?}: {error}")),
    })
}

/// The new `LD_PRELOAD`. The user's libraries stay first, as a sanitizer's must.
fn libraries() -> Result<OsString, Failure> {
    let ours = env::current_exe()?.with_file_name("../lib/libebbflow_preload.so");
    let ours = ours.canonicalize().map_err(|_| {
        bad(format!("{} is missing: --preload comes with the wheel and with the C installation", ours.display()))
    })?;
    if ours.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        let path = ours.display();
        return Err(bad(format!("LD_PRELOAD cannot name {path}, which has a space, ':' or '$'; install elsewhere")));
    }
    let theirs = env::var_os("LD_PRELOAD").filter(|theirs| !theirs.is_empty());
    Ok(Vec::from_iter(theirs.into_iter().chain([ours.into()])).join(OsStr::new(":")))
}

/// The new `EBBFLOW_CONF`, checked.
fn settings(options: &Options) -> Result<String, Failure> {
    let mut settings = Vec::from_iter(env::var("EBBFLOW_CONF").ok().filter(|given| !given.is_empty()));
    for (key, size) in [("limit", &options.limit), ("overflow", &options.overflow)] {
        let Some(size) = size else { continue };
        // A comma would start another setting.
        if size.contains(',') {
            return Err(bad(format!("--{key}: {size:?} is not a size such as 4096, 512MiB, 1.5GiB or 80%")));
        }
        settings.push(format!("{key}={size}"));
    }
    if let Some(record) = &options.record {
        let path = std::path::absolute(record).ok().and_then(|path| Some(path.to_str()?.replace(',', "\\,")));
        let path = path.ok_or_else(|| bad(format!("--record: {record:?} cannot be a recording's name")))?;
        // Each process that the command starts takes the next number, even if the one before it has ended.
        settings.push(format!("overwrite=false,record={path}"));
    }
    let settings = settings.join(",");
    settings.parse::<Config>().map_err(|error| bad(error.to_string()))?;
    Ok(settings)
}

/// Checks that the recording can be written and is no input of the command, and removes what an earlier run left.
fn clear(record: &Path, command: &[OsString]) -> Result<(), Failure> {
    let values = command.iter().filter_map(|word| word.as_bytes().splitn(2, |&byte| byte == b'=').nth(1));
    let named: Vec<&OsStr> = command.iter().map(OsString::as_os_str).chain(values.map(OsStr::from_bytes)).collect();
    let notes = [record.as_os_str(), OsStr::new("notes")].join(OsStr::new("."));
    if let Some(input) = Trace::find_input_among(&named, [record.into(), notes.into()]) {
        return Err(bad(format!("--record: that would replace {input:?}, which the command names")));
    }
    if record.exists() && !record.is_file() {
        return Err(bad(format!("--record: {record:?} is not a regular file")));
    }
    let cleared = fs::File::options().append(true).create(true).open(record).and_then(|_| fs::remove_file(record));
    cleared.map_err(|error| bad(format!("--record: cannot write {record:?}: {error}")))
}
