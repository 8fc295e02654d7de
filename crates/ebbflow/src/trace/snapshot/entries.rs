//! From a snapshot's dictionaries to one GPU's segments, blocks and history.

use super::books::Span;
use super::pickle::Value;
use crate::trace::foreign::ADVICE;
use crate::trace::origins::Origins;
use std::collections::HashMap;

const MOST_ENTRIES: usize = 16_000_000;
const MOST_POOLS: usize = 1 << 16;
const NOT_A_SNAPSHOT: &str = "the pickle is not a PyTorch memory snapshot: it has no \"segments\" or \"device_traces\"";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    Grow { expandable: bool },
    Shrink { expandable: bool },
    OutOfMemory { device_free: Option<u64> },
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub action: Action,
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
    pub origin: u32,
    /// The number of a segment's private pool, or 0.
    pub pool: u32,
    pub time: Option<u64>,
}

/// One GPU's part of a snapshot.
#[derive(Default)]
pub(super) struct Gpu {
    pub number: u64,
    /// The GPUs that the snapshot says anything about.
    pub all: Vec<u64>,
    /// The segments when the snapshot was taken.
    pub spans: Vec<Span>,
    /// The blocks that were live then, as allocations.
    pub blocks: Vec<Entry>,
    pub history: Vec<Entry>,
    pub unknown_actions: u64,
    pub origins: Origins,
    /// Each dictionary that has been read as a frame: its number, and whether it is Python's.
    frames: HashMap<u32, (u32, bool)>,
    /// The origin of each list that has been read as a stack.
    stacks: HashMap<u32, u32>,
    /// The number for each private pool's id.
    pools: HashMap<[u64; 2], u32>,
}

fn number(value: Option<Value<'_>>, key: &str) -> Result<u64, String> {
    value.and_then(Value::number).ok_or_else(|| format!("{key:?} is missing, or is not a whole number from 0 up"))
}

fn or_zero(value: Option<Value<'_>>) -> u64 {
    value.and_then(Value::number).unwrap_or(0)
}

/// A missing list is an empty one.
fn list<'a>(value: Option<Value<'a>>, key: &str) -> Result<Vec<Value<'a>>, String> {
    let Some(value) = value else { return Ok(Vec::new()) };
    let members = value.list()?.ok_or_else(|| format!("{key:?} is not a list"))?;
    if members.len() > MOST_ENTRIES {
        return Err(format!("{key:?} has more than the limit of {MOST_ENTRIES} entries"));
    }
    Ok(members.collect())
}

fn fields<'a, const N: usize>(value: Value<'a>, keys: [&str; N]) -> Result<[Option<Value<'a>>; N], String> {
    value.fields(keys)?.ok_or_else(|| "it is not a dictionary".into())
}

impl Gpu {
    pub fn read(root: Value<'_>, wanted: Option<u32>) -> Result<Self, String> {
        let [segments, traces] = match root.fields(["segments", "device_traces"])? {
            // `torch.cuda.memory_snapshot()` gives the segments alone.
            None if root.list()?.is_some() => [Some(root), None],
            None | Some([None, None]) => return Err(format!("{NOT_A_SNAPSHOT}; {ADVICE}")),
            Some(found) => found,
        };
        let (segments, traces) = (list(segments, "segments")?, list(traces, "device_traces")?);
        let in_segment = |index: usize| move |cause| format!("segment {index}: {cause}");
        // For each GPU: whether it ran out of memory, its entries, and its bytes.
        let (mut claims, mut owners) = (HashMap::<u64, (bool, usize, u64)>::new(), Vec::new());
        for (index, &segment) in segments.iter().enumerate() {
            let [device, size] = fields(segment, ["device", "total_size"]).map_err(in_segment(index))?;
            let claim = claims.entry(or_zero(device)).or_default();
            claim.2 = claim.2.saturating_add(or_zero(size));
            owners.push(or_zero(device));
        }
        for (device, &trace) in traces.iter().enumerate() {
            for entry in list(Some(trace), "device_traces")? {
                let claim = claims.entry(device as u64).or_default();
                let action = entry.fields(["action"])?.and_then(|[action]| action?.bytes());
                (claim.0, claim.1) = (claim.0 || action == Some(b"oom"), claim.1 + 1);
            }
        }
        let mut gpu = Self { all: claims.keys().copied().collect(), ..Self::default() };
        gpu.all.sort_unstable();
        let busiest = gpu.all.iter().rev().copied().max_by_key(|device| claims[device]).unwrap_or(0);
        gpu.number = wanted.map_or(busiest, u64::from);
        if wanted.is_some() && !claims.contains_key(&gpu.number) {
            return Err(format!("the snapshot has nothing on GPU {}; it has {}", gpu.number, gpu.listing()));
        }
        for (index, &segment) in segments.iter().enumerate() {
            if owners[index] == gpu.number {
                gpu.add_segment(segment).map_err(in_segment(index))?;
            }
        }
        let history = list(usize::try_from(gpu.number).ok().and_then(|at| traces.get(at)).copied(), "device_traces")?;
        for (index, entry) in history.into_iter().enumerate() {
            gpu.add_entry(entry).map_err(|cause| format!("entry {index} of GPU {}: {cause}", gpu.number))?;
        }
        Ok(gpu)
    }

    pub fn listing(&self) -> String {
        let numbers: Vec<String> = self.all.iter().take(64).map(u64::to_string).collect();
        if numbers.is_empty() { "no GPU".into() } else { format!("GPUs {}", numbers.join(", ")) }
    }

    fn frame(&mut self, frame: Value<'_>) -> Result<(u32, bool), String> {
        if let Some(&known) = self.frames.get(&frame.id) {
            return Ok(known);
        }
        let [file, line, function] = frame.fields(["filename", "line", "name"])?.unwrap_or_default();
        let [file, function] = [file, function].map(|name| {
            let name = name.and_then(Value::bytes).unwrap_or(b"?");
            String::from_utf8_lossy(&name[..name.len().min(1024)])
        });
        let is_python = file.ends_with(".py") || file.starts_with('<') && file.ends_with('>');
        let number = self.origins.frame(&file, or_zero(line).try_into().unwrap_or(0), &function)?;
        self.frames.insert(frame.id, (number, is_python));
        Ok((number, is_python))
    }

    /// Where there are Python frames, those of C++ between them are left out.
    fn origin(&mut self, frames: Option<Value<'_>>) -> Result<u32, String> {
        let Some(list) = frames else { return Ok(0) };
        if let Some(&origin) = self.stacks.get(&list.id) {
            return Ok(origin);
        }
        let Some(frames) = list.list()? else { return Ok(0) };
        let frames = frames.map(|frame| self.frame(frame)).collect::<Result<Vec<_>, _>>()?;
        let has_python = frames.iter().any(|&(_, is_python)| is_python);
        let kept = frames.iter().filter(|&&(_, is_python)| is_python == has_python);
        let stack = self.origins.stack(kept.map(|&(number, _)| number).collect())?;
        let origin = self.origins.origin(0, stack)?;
        self.stacks.insert(list.id, origin);
        Ok(origin)
    }

    fn pool(&mut self, id: Option<Value<'_>>) -> Result<u32, String> {
        let Some(mut parts) = id.map(Value::list).transpose()?.flatten() else { return Ok(0) };
        let (id, next) = ([or_zero(parts.next()), or_zero(parts.next())], self.pools.len() as u32 + 1);
        if self.pools.len() > MOST_POOLS {
            return Err(format!("more than the limit of {MOST_POOLS} private pools"));
        }
        Ok(if id == [0, 0] { 0 } else { *self.pools.entry(id).or_insert(next) })
    }

    fn add_segment(&mut self, segment: Value<'_>) -> Result<(), String> {
        let [address, size, stream, pool, expandable, blocks] =
            fields(segment, ["address", "total_size", "stream", "segment_pool_id", "is_expandable", "blocks"])?;
        let (start, stream) = (number(address, "address")?, or_zero(stream));
        let end = start.saturating_add(number(size, "total_size")?);
        let pool = self.pool(pool)?;
        self.spans.push(Span { start, end, stream, pool, expandable: or_zero(expandable) != 0 });
        // Before PyTorch 2.1, blocks have no address.
        let mut next = start;
        for block in list(blocks, "blocks")? {
            let [address, size, requested, state, frames, history] =
                fields(block, ["address", "size", "requested_size", "state", "frames", "history"])?;
            let (address, size) = (address.and_then(Value::number).unwrap_or(next), number(size, "size")?);
            next = address.saturating_add(size);
            if state.and_then(Value::bytes).is_some_and(|state| state.starts_with(b"active")) {
                // Before PyTorch 2.1, these are in a list of the block's uses, the latest first.
                let latest = history.map(Value::list).transpose()?.flatten().and_then(|mut uses| uses.next());
                let old = latest.map(|latest| latest.fields(["real_size", "frames"])).transpose()?.flatten();
                let [old_requested, old_frames] = old.unwrap_or_default();
                let bytes = Some(or_zero(requested.or(old_requested))).filter(|&bytes| bytes > 0).unwrap_or(size);
                let origin = self.origin(frames.or(old_frames))?;
                self.blocks.push(Entry { action: Action::Alloc, address, bytes, stream, origin, pool, time: None });
            }
        }
        if self.blocks.len() > MOST_ENTRIES {
            Err(format!("more than the limit of {MOST_ENTRIES} blocks"))
        } else {
            Ok(())
        }
    }

    fn add_entry(&mut self, entry: Value<'_>) -> Result<(), String> {
        let [action, address, size, stream, time, frames, device_free, metadata, pool] = fields(
            entry,
            ["action", "addr", "size", "stream", "time_us", "frames", "device_free", "user_metadata", "pool_id"],
        )?;
        let action = match action.and_then(Value::bytes).ok_or("it has no \"action\"")? {
            b"alloc" => Action::Alloc,
            b"free_requested" => Action::FreeRequested,
            b"free_completed" | b"free" => Action::FreeCompleted,
            name @ (b"segment_alloc" | b"segment_map") => Action::Grow { expandable: name == b"segment_map" },
            name @ (b"segment_free" | b"segment_unmap") => Action::Shrink { expandable: name == b"segment_unmap" },
            b"oom" => Action::OutOfMemory { device_free: device_free.and_then(Value::number) },
            name => {
                self.unknown_actions += u64::from(name != b"snapshot");
                return Ok(());
            }
        };
        let is_refusal = matches!(action, Action::OutOfMemory { .. });
        let address = if is_refusal { 0 } else { number(address, "addr")? };
        let mut origin = if is_refusal || action == Action::Alloc { self.origin(frames)? } else { 0 };
        if let Some(tag) = metadata.and_then(Value::bytes).filter(|tag| !tag.is_empty() && action == Action::Alloc) {
            origin = self.origins.tagged(origin, &String::from_utf8_lossy(&tag[..tag.len().min(1024)]))?;
        }
        let (bytes, time) = (number(size, "size")?, time.and_then(Value::number));
        let pool = self.pool(pool)?;
        self.history.push(Entry { action, address, bytes, stream: or_zero(stream), origin, pool, time });
        Ok(())
    }
}
