//! A framework in small: tensors that hold one repeated byte, operations that check and write them, and a clock.

use ebbflow::runtime::{Holder, Offloader, Operation, Ticket, Use};
use ebbflow::sim::Sim;
use ebbflow::{Block, Pool, Result, Stream};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU8;
use std::sync::{Arc, Mutex, Weak};

/// Bytes a second, in each direction.
pub const LINK: f64 = 50e9;

/// The host's seconds for an operation, and for mapping a page and unmapping it later.
const HOST: (f64, f64) = (20e-6, 60e-6);

/// When each stream would get to the end of its work, in seconds.
struct Clock {
    pool: Pool,
    /// Without the time for mapping.
    host: f64,
    compute: f64,
    /// To the host, and from it.
    link: [f64; 2],
}

impl Clock {
    fn mapping(&self) -> f64 {
        self.pool.stats().pages_remapped as f64 * HOST.1
    }

    /// The soonest that work could start that is queued now.
    fn next(&self) -> f64 {
        self.compute.max(self.host + self.mapping())
    }
}

struct Storage {
    ticket: Option<Ticket>,
    block: Block,
    stream: Stream,
    byte: u8,
    is_blank: bool,
    is_away: bool,
    is_watched: bool,
    is_touched: bool,
    transfer_ends: f64,
    clock: Arc<Mutex<Clock>>,
}

impl Storage {
    fn await_transfer(&self) {
        let mut clock = self.clock.lock().unwrap();
        clock.compute = clock.compute.max(self.transfer_ends);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.await_transfer();
    }
}

#[derive(Clone)]
pub struct Tensor(Arc<Mutex<Storage>>);

impl Tensor {
    pub fn address(&self) -> u64 {
        self.0.lock().unwrap().block.address()
    }

    pub fn id(&self) -> Option<u64> {
        self.0.lock().unwrap().ticket.as_ref().map(Ticket::id)
    }

    pub fn is_away(&self) -> bool {
        self.0.lock().unwrap().is_away
    }

    /// Says that its address is about to be taken.
    pub fn keep(&self) {
        let ticket = self.0.lock().unwrap().ticket.take();
        ticket.iter().for_each(Ticket::keep);
        let mut storage = self.0.lock().unwrap();
        (storage.ticket, storage.is_touched) = (ticket, true);
    }

    /// Writes to it outside any operation, as an extension would.
    pub fn write_unseen(&self, sim: &Sim, byte: u8) {
        // It would race with a write-back. That is then thrown away, but the simulator cannot know.
        sim.device().synchronize().unwrap();
        let mut storage = self.0.lock().unwrap();
        sim.write(&storage.stream, storage.block.address(), storage.block.len(), byte);
        (storage.byte, storage.is_touched) = (byte, storage.is_touched || storage.is_watched);
    }

    pub fn read_unseen(&self, sim: &Sim, stream: Option<&Stream>) {
        let storage = self.0.lock().unwrap();
        sim.expect(stream.unwrap_or(&storage.stream), storage.block.address(), storage.block.len(), storage.byte);
    }
}

struct Watcher(Weak<Mutex<Storage>>);

impl Watcher {
    fn set_watched(&self, is_watched: bool) -> bool {
        let Some(storage) = self.0.upgrade() else { return false };
        let mut storage = storage.lock().unwrap();
        storage.is_watched = is_watched;
        !storage.is_touched
    }
}

impl Holder for Watcher {
    fn with_block(&mut self, action: &mut dyn FnMut(&mut Block)) -> bool {
        let Some(storage) = self.0.upgrade() else { return false };
        let storage = &mut *storage.lock().unwrap();
        if storage.is_touched {
            return false;
        }
        let before = storage.block.address();
        action(&mut storage.block);
        if storage.block.address() == before {
            let mut clock = storage.clock.lock().unwrap();
            let (next, link) = (clock.next(), &mut clock.link[usize::from(storage.is_away)]);
            *link = link.max(next) + storage.block.len() as f64 / LINK;
            storage.transfer_ends = *link;
        } else {
            storage.is_away = !storage.is_away;
            storage.await_transfer();
        }
        true
    }

    fn watch(&mut self) -> bool {
        self.set_watched(true)
    }

    fn unwatch(&mut self) -> bool {
        self.set_watched(false)
    }
}

/// One operation.
#[derive(Default)]
pub struct Op<'a> {
    pub name: &'a str,
    pub seconds: f64,
    pub reads: &'a [&'a Tensor],
    pub writes: &'a [&'a Tensor],
    /// The sizes of its outputs.
    pub makes: &'a [u64],
    pub stream: Option<&'a Stream>,
    pub is_opaque: bool,
    /// Whether it leaves its outputs unwritten.
    pub is_blank: bool,
    /// What operations within it are given.
    pub within: &'a [&'a Tensor],
}

pub struct Framework<'a> {
    pub sim: &'a Sim,
    pub pool: Pool,
    pub offloader: Arc<Offloader>,
    pub stream: Stream,
    /// Bytes that operations have used in place on the host.
    pub used_away: u64,
    clock: Arc<Mutex<Clock>>,
    last_byte: u8,
}

impl<'a> Framework<'a> {
    pub fn new(sim: &'a Sim, settings: &str) -> Self {
        let pool = Pool::with_config(sim.device(), &settings.parse().unwrap()).unwrap();
        let (offloader, stream) = (Offloader::new(&pool).unwrap(), Self::stream(sim));
        let clock = Arc::new(Mutex::new(Clock { pool: pool.clone(), host: 0.0, compute: 0.0, link: [0.0; 2] }));
        Self { sim, pool, offloader, stream, used_away: 0, clock, last_byte: 0 }
    }

    pub fn stream(sim: &Sim) -> Stream {
        sim.device().create_stream().unwrap().strict(NonZeroU8::MIN)
    }

    /// Waits for the stream, and returns the time.
    pub fn finish_step(&self) -> f64 {
        self.stream.synchronize().unwrap();
        let mut clock = self.clock.lock().unwrap();
        clock.host = clock.next() - clock.mapping();
        clock.next()
    }

    fn follow(&self, tensor: &Tensor, writes: bool) -> Option<Use> {
        let Storage { ticket, block, stream, is_touched, .. } = &mut *tensor.0.lock().unwrap();
        let holder = || Box::new(Watcher(Arc::downgrade(&tensor.0))) as _;
        let is_kept = *is_touched && ticket.is_none();
        Some(Use { id: (!is_kept).then(|| self.offloader.follow(ticket, block, stream, holder))??, writes })
    }

    fn alloc(&self, operation: Option<&mut Operation>, bytes: u64, stream: &Stream) -> Result<Tensor> {
        let (block, ticket) = match operation {
            Some(operation) => operation.alloc(bytes, stream)?,
            None => (self.pool.alloc(bytes, stream)?, None),
        };
        let is_away = Offloader::is_alarming(&block);
        if is_away {
            self.offloader.arm();
        }
        let (stream, clock, (byte, is_watched, is_touched, transfer_ends)) =
            (stream.clone(), self.clock.clone(), Default::default());
        let storage = Storage {
            ticket,
            block,
            stream,
            byte,
            is_blank: true,
            is_away,
            is_watched,
            is_touched,
            transfer_ends,
            clock,
        };
        Ok(Tensor(Arc::new(Mutex::new(storage))))
    }

    pub fn try_run(&mut self, op: Op<'_>) -> Result<Vec<Tensor>> {
        let stream = op.stream.unwrap_or(&self.stream).clone();
        let inputs = || op.reads.iter().map(|it| (*it, false)).chain(op.writes.iter().map(|it| (*it, true)));
        let mut operation = self.offloader.is_armed().then(|| {
            let uses: Vec<Use> = inputs().filter_map(|(tensor, writes)| self.follow(tensor, writes)).collect();
            let name = BuildHasherDefault::<DefaultHasher>::default().hash_one(op.name);
            self.offloader.begin(name, &stream, &uses, !op.is_opaque)
        });
        // A kernel may take its inputs' addresses before it allocates.
        let addresses: Vec<u64> = inputs().map(|(tensor, _)| tensor.address()).collect();
        let outputs = op.makes.iter().map(|&bytes| self.alloc(operation.as_mut(), bytes, &stream));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        for ((tensor, _), address) in inputs().zip(addresses) {
            let storage = tensor.0.lock().unwrap();
            if !storage.is_blank {
                self.sim.expect(&stream, address, storage.block.len(), storage.byte);
            }
        }
        let mut on_link = [0, 0];
        for (tensor, writes) in inputs().chain(outputs.iter().filter(|_| !op.is_blank).map(|it| (it, true))) {
            let mut storage = tensor.0.lock().unwrap();
            on_link[usize::from(writes)] += u64::from(storage.is_away) * storage.block.len();
            if writes {
                self.last_byte = self.last_byte.wrapping_add(1);
                (storage.byte, storage.is_blank) = (self.last_byte, false);
                storage.await_transfer();
                self.sim.write(&stream, storage.block.address(), storage.block.len(), storage.byte);
            }
        }
        if let Some(operation) = &mut operation {
            operation.add(&op.within.iter().filter_map(|tensor| self.follow(tensor, false)).collect::<Vec<_>>(), true);
            operation.add(&outputs.iter().filter_map(|tensor| self.follow(tensor, true)).collect::<Vec<_>>(), true);
        }
        self.used_away += on_link[0] + on_link[1];
        let mut clock = self.clock.lock().unwrap();
        clock.host += HOST.0;
        clock.compute = clock.next() + op.seconds.max((on_link[0] + on_link[1]) as f64 / LINK);
        drop(clock);
        Ok(outputs)
    }

    pub fn run(&mut self, op: Op<'_>) -> Vec<Tensor> {
        self.try_run(op).unwrap()
    }

    pub fn make(&mut self, name: &str, seconds: f64, reads: &[&Tensor], bytes: u64) -> Tensor {
        self.run(Op { name, seconds, reads, makes: &[bytes], ..Op::default() }).remove(0)
    }
}
