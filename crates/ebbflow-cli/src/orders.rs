//! `ebbflow trim` and `ebbflow limit`: orders for a running process.

use crate::top::{self, size};
use crate::{BAD_INPUT, BROKEN, Failure, printable};
use ebbflow::Amount;
use ebbflow::runtime::channel::Order;
use serde_json::Value;
use std::io::Write;
use std::time::Duration;

/// Giving memory back waits for the work that is queued on it.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Trim {
    /// A process that `ebbflow top` lists
    pid: u32,
}

#[derive(clap::Args)]
pub struct Limit {
    /// A process that `ebbflow top` lists
    pid: u32,
    /// The most that it may hold on a GPU, such as 16GiB or 80%, or none
    size: String,
    /// Which of its GPUs, as it numbers them [default: each]
    #[arg(long, value_name = "N")]
    gpu: Option<u32>,
}

fn give(pid: u32, order: Order, out: &mut impl Write) -> Result<(), Failure> {
    let failure = |status, cause: &str| Failure(status, format!("process {pid} {cause}"));
    let process = top::processes()?.into_iter().find(|process| process.pid == pid);
    let process = process.ok_or_else(|| failure(BAD_INPUT, "is not one of yours that ebbflow top lists"))?;
    if process.status.is_none() {
        return Err(failure(BROKEN, "does not answer, and nothing was changed"));
    }
    let reply = process.order(order, PATIENCE).and_then(|reply| Ok(serde_json::from_str::<Value>(&reply)?));
    let reply = reply.map_err(|error| failure(BROKEN, &format!("did not reply, but may still do it: {error}")))?;
    if let Some(error) = reply["error"].as_str() {
        return Err(failure(BROKEN, &format!("could not do it: {error}")));
    }
    writeln!(out, "Process {pid} gave back {}.", size(&reply["released_bytes"]))?;
    for device in reply["devices"].as_array().into_iter().flatten() {
        let (name, limit) = (printable(device["device"].as_str().unwrap_or("")), &device["limit"]);
        let ending = match limit.as_u64() {
            None => "and has no limit".into(),
            cap if device["held_bytes"].as_u64() > cap => format!("and cannot grow: its limit is {}", size(limit)),
            Some(_) => format!("under a limit of {}", size(limit)),
        };
        let (held, live) = (size(&device["held_bytes"]), size(&device["live_bytes"]));
        writeln!(out, "On {name} it holds {held} with {live} live, {ending}.")?;
    }
    Ok(())
}

pub fn trim(options: &Trim, out: &mut impl Write) -> Result<(), Failure> {
    give(options.pid, Order::Trim, out)
}

pub fn limit(options: &Limit, out: &mut impl Write) -> Result<(), Failure> {
    let limit = (!options.size.eq_ignore_ascii_case("none")).then(|| options.size.parse::<Amount>()).transpose()?;
    give(options.pid, Order::Limit { limit, device: options.gpu }, out)
}
