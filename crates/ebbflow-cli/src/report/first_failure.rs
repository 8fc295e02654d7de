//! What a Python process prints when it dies for lack of GPU memory. `python/ebbflow/_failure.py` sends the facts.

use super::infer::first_guess;
use super::names::share;
use super::roles::Role;
use crate::kinds::{Kind, Split};
use crate::remedies::{self, Need};
use crate::{BAD_INPUT, Failure, printable};
use ebbflow::Bytes;
use serde_json::Value;
use std::cmp::Reverse;
use std::io::{Read, Write};

const MOST_HOLDERS: usize = 6;
const MOST_PROCESSES: usize = 8;

struct Facts(Value);

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

fn row(bytes: u64, of: u64, name: &str) -> String {
    format!("{:>13} {:>4.0}%  {name}", Bytes(bytes), share(bytes, of))
}

impl Facts {
    fn figure(&self, key: &str) -> u64 {
        self.0[key].as_u64().unwrap_or(0)
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &Value> {
        self.0[key].as_array().into_iter().flatten()
    }

    /// The largest first. What no object accounts for is autograd's, if the failure came in a pass.
    fn holders(&self, role: Role) -> Vec<(Kind, &str, u64)> {
        let kind = |key| Kind::ALL.into_iter().find(|kind| kind.key() == key).unwrap_or(Kind::Rest);
        let mut holders: Vec<_> =
            self.list("holders").map(|it| (kind(text(&it[0])), text(&it[1]), it[2].as_u64().unwrap_or(0))).collect();
        let unseen = holders.iter().fold(self.figure("live"), |left, holder| left.saturating_sub(holder.2));
        holders.push(match role {
            Role::Forward | Role::Backward | Role::Loss => (Kind::Activations, "saved for the backward pass", unseen),
            _ => (Kind::Rest, "no Python object, as with workspaces", unseen),
        });
        holders.retain(|holder| holder.2 > 0);
        holders.sort_by_key(|holder| Reverse(holder.2));
        holders
    }

    fn neighbours(&self) -> Vec<String> {
        let total = self.figure("device_total");
        let outside =
            self.0["device_free"].as_u64().map(|free| total.saturating_sub(free).saturating_sub(self.figure("held")));
        let amount =
            outside.map_or(String::new(), |bytes| format!(", {} of its {} is in use", Bytes(bytes), Bytes(total)));
        let opening = format!("On the card but outside this pool{amount}.");
        if self.0["processes"].is_null() {
            return vec![format!("{opening} nvidia-smi did not list its processes.")];
        }
        let is_ours = |process: &&Value| text(&process[0]).parse() == Ok(self.figure("pid"));
        let bytes = |process: &Value| text(&process[1]).parse::<u64>().ok().map(|mib| mib.saturating_mul(1 << 20));
        let mut others: Vec<&Value> = self.list("processes").filter(|process| !is_ours(process)).collect();
        others.sort_by_key(|process| Reverse(bytes(process)));
        let heading = match () {
            () if others.is_empty() => "nvidia-smi shows no other process.",
            () if self.list("processes").any(|process| is_ours(&process)) => "Other processes:",
            // A container has ids of its own.
            () => "Its processes, which may include this one under another id:",
        };
        let line = |process: &&Value| {
            let size = bytes(process).map_or("unknown".into(), |bytes| Bytes(bytes).to_string());
            format!("{size:>13}  process {} {}", text(&process[0]), text(&process[2]))
        };
        [format!("{opening} {heading}")].into_iter().chain(others.iter().take(MOST_PROCESSES).map(line)).collect()
    }

    fn next_commands(&self, short: u64) -> Vec<String> {
        let (options, program) = (text(&self.0["command"]["options"]), text(&self.0["command"]["program"]));
        let run =
            |more| format!("    ebbflow run {options}{}{more} -- {program}", if options.is_empty() { "" } else { " " });
        let mut lines = Vec::new();
        if self.figure("is_limit") == 1 {
            let needed = Bytes(self.figure("needed"));
            lines.push(format!("The limit of {} would have to be at least {needed}.", Bytes(self.figure("ceiling"))));
        }
        match self.0["overflow_limit"].as_u64() {
            Some(0) => lines.extend([format!("{}:", remedies::overflow(short)), run("--overflow auto")]),
            Some(limit) => {
                let (limit, more) = (Bytes(limit), Bytes(self.figure("requested")));
                lines.push(format!("The {limit} of overflow is used up too. This request needs up to {more} more."));
            }
            None => {}
        }
        lines.push("To see where each block came from, and any leak:".into());
        lines.push(format!("{}; ebbflow report run.csv -o report.html", run("--record run.csv --sites")));
        lines
    }

    fn lines(&self) -> Vec<String> {
        let calls: Vec<_> = self.list("stack").map(|call| (text(&call[0]), text(&call[1]))).collect();
        let (role, live, requested) = (Role::of_calls(&calls), self.figure("live"), self.figure("requested"));
        let holders = self.holders(role);
        let split = holders.iter().fold(Split::default(), |split, &(kind, _, bytes)| split.with(kind, bytes));
        // Where scraps are to blame, the sums say that it fits.
        let short = Some(self.figure("needed").saturating_sub(self.figure("ceiling")))
            .filter(|&it| it > 0)
            .unwrap_or(requested);
        let mut lines = vec![format!(
            "ebbflow: process {} ran out of memory on {}: it asked for {} with {} live, and had room for {}.",
            self.figure("pid"),
            text(&self.0["device"]),
            Bytes(requested),
            Bytes(live),
            Bytes(self.figure("ceiling").saturating_add(self.figure("overflow_limit"))),
        )];
        if !holders.is_empty() {
            lines.push("By kind, as inferred from Python's objects:".into());
            let kinds = split.largest_first().into_iter();
            lines.extend(kinds.map(|kind| row(split[kind], split.total(), kind.name())));
            lines.push("The largest holders:".into());
            lines.extend(holders.iter().take(MOST_HOLDERS).map(|&(_, name, bytes)| row(bytes, split.total(), name)));
        }
        lines.extend(self.neighbours());
        let split = split.with(first_guess(role), requested);
        let without_activations = split.total().saturating_sub(split[Kind::Activations]);
        lines.extend(Need { split, without_activations, short: Some(short) }.remedies());
        lines.extend(self.next_commands(short));
        lines
    }
}

pub fn run(input: impl Read, out: &mut impl Write) -> Result<(), Failure> {
    let facts = serde_json::from_reader(std::io::BufReader::new(input));
    let facts = Facts(facts.map_err(|error| Failure(BAD_INPUT, format!("the facts of the failure: {error}")))?);
    let lines: Vec<String> = facts.lines().iter().map(|line| printable(line)).collect();
    // One write, so that ranks do not interleave.
    Ok(out.write_all(format!("\n{}\n", lines.join("\n  ")).as_bytes())?)
}
