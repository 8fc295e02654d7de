//! `ebbflow top`: the user's processes on ebbflow.

use crate::{BROKEN, Failure, printable};
use ebbflow::Bytes;
use ebbflow::runtime::channel::{self, Process};
use serde_json::{Value, json};
use std::io::{IsTerminal, Write, stdout};
use std::time::Duration;

/// A process that takes longer is listed as not answering.
const PATIENCE: Duration = Duration::from_secs(1);
const REFRESH: Duration = Duration::from_secs(1);
const LONGEST_COMMAND: usize = 200;
const NOBODY: &str = "None of your processes is on ebbflow. Start one with “ebbflow run”, or call ebbflow.listen().";

#[derive(clap::Args)]
pub struct Options {
    /// Print one line of JSON for each process, once
    #[arg(long)]
    json: bool,
    /// Print the list once, even on a terminal
    #[arg(long)]
    once: bool,
}

pub fn processes() -> Result<Vec<Process>, Failure> {
    channel::processes(PATIENCE).map_err(|error| Failure(BROKEN, format!("cannot list the processes: {error}")))
}

fn describe(process: &Process) -> Value {
    let line = std::fs::read(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
    let command = String::from_utf8_lossy(&line).trim_end_matches('\0').replace('\0', " ");
    let status =
        process.status.as_deref().and_then(|status| serde_json::from_str::<serde_json::Map<_, _>>(status).ok());
    let mut all = json!({"pid": process.pid, "command": command, "answering": status.is_some()});
    for (key, value) in status.into_iter().flatten() {
        all[key] = value;
    }
    all
}

pub fn size(value: &Value) -> String {
    value.as_u64().map_or(String::new(), |bytes| Bytes(bytes).to_string())
}

fn row(pid: &str, [live, held, overflow, limit]: [String; 4], what: &str) -> String {
    printable(&format!("{pid:>7} {live:>11} {held:>11} {overflow:>11} {limit:>11}  {what}"))
}

fn figures(of: &Value) -> [String; 4] {
    ["live_bytes", "held_bytes", "overflow_bytes", "limit"].map(|key| size(&of[key]))
}

fn rows(process: &Value) -> Vec<String> {
    let command: String = process["command"].as_str().unwrap_or("").chars().take(LONGEST_COMMAND).collect();
    let state = if process["answering"] == true { "" } else { "(not answering) " };
    let mut rows = vec![printable(&format!("{:>7} {state}{command}", process["pid"].to_string()))];
    for device in process["devices"].as_array().into_iter().flatten() {
        rows.push(row("", figures(device), device["device"].as_str().unwrap_or("")));
        let members = |key| device[key].as_object().into_iter().flatten();
        rows.extend(members("libraries").map(|(name, share)| row("", figures(share), &format!("  {name}"))));
        // With no other tag, the untagged memory is all of it.
        let is_shown = |tag: &Value| members("tags").count() > 1 || tag["asleep"] == true;
        rows.extend(members("tags").filter(|(_, tag)| is_shown(tag)).map(|(name, tag)| {
            row("", figures(tag), &format!("  tag {name}{}", if tag["asleep"] == true { " (asleep)" } else { "" }))
        }));
    }
    if process["pinned_held_bytes"].as_u64() > Some(0) {
        let pinned = json!({"live_bytes": process["pinned_live_bytes"], "held_bytes": process["pinned_held_bytes"]});
        rows.push(row("", figures(&pinned), "pinned"));
    }
    rows
}

fn table() -> Result<Vec<String>, Failure> {
    let rows: Vec<String> = processes()?.iter().flat_map(|process| rows(&describe(process))).collect();
    let heading = row("pid", ["live", "held", "overflow", "limit"].map(String::from), "");
    Ok([if rows.is_empty() { NOBODY } else { heading.trim_end() }.to_owned()].into_iter().chain(rows).collect())
}

/// Draws over the last list. It changes no mode of the terminal, so Ctrl-C leaves nothing to restore.
fn redraw(out: &mut impl Write, mut lines: Vec<String>) -> Result<(), Failure> {
    let size = rustix::termios::tcgetwinsize(stdout()).ok().filter(|size| size.ws_row > 2 && size.ws_col > 1);
    let (height, width) = size.map_or((24, 80), |size| (usize::from(size.ws_row), usize::from(size.ws_col)));
    if lines.len() >= height {
        let more = lines.split_off(height - 2).len();
        lines.push(format!("{more} more lines: add --once for all."));
    }
    let drawn = lines.iter().map(|line| line.chars().take(width - 1).chain("\x1b[K\n".chars()).collect::<String>());
    write!(out, "\x1b[H{}\x1b[J", drawn.collect::<String>())?;
    Ok(out.flush()?)
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<(), Failure> {
    if options.json {
        return Ok(processes()?.iter().try_for_each(|process| writeln!(out, "{}", describe(process)))?);
    }
    if options.once || !stdout().is_terminal() {
        return Ok(writeln!(out, "{}", table()?.join("\n"))?);
    }
    loop {
        redraw(out, table()?)?;
        std::thread::sleep(REFRESH);
    }
}
