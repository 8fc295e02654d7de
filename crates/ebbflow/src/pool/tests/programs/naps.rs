//! Tags, sleep and wake as operations of the random programs.

use super::refusals::{Request, Source};
use super::{Live, Op, Program, STREAMS, assert_clean, device, op, run, size};
use crate::size::{KIB, MIB};
use crate::{Arena, Config, Contents, Pool};
use proptest::prelude::*;

const TAGS: [(&str, Contents); 3] =
    [("kept", Contents::Keep), ("scratch", Contents::Discard), (Pool::UNTAGGED, Contents::Keep)];

/// A `tag` indexes `TAGS`, and `None` is the whole pool.
#[derive(Clone, Debug)]
pub enum Nap {
    Alloc { tag: usize, stream: usize, bytes: u64 },
    Capture { stream: usize, sizes: Vec<u64> },
    Sleep { tag: Option<usize> },
    Wake { tag: Option<usize> },
}

pub fn nap() -> impl Strategy<Value = Nap> {
    let tag = || prop::option::of(0..TAGS.len());
    prop_oneof![
        2 => (0..STREAMS, 1..32 * KIB).prop_map(|(stream, bytes)| Nap::Alloc { tag: 0, stream, bytes }),
        6 => (0..STREAMS, size()).prop_map(|(stream, bytes)| Nap::Alloc { tag: 1, stream, bytes }),
        1 => (0..STREAMS, prop::collection::vec(size(), 1..4)).prop_map(|(stream, sizes)| Nap::Capture { stream, sizes }),
        5 => tag().prop_map(|tag| Nap::Sleep { tag }),
        5 => tag().prop_map(|tag| Nap::Wake { tag }),
    ]
}

pub fn is_asleep(arena: &Arena) -> bool {
    arena.engine().unwrap().lock().arena(arena.id()).is_asleep()
}

fn is_in(live: &Live, tag: Option<usize>) -> bool {
    tag.is_none_or(|tag| live.block.tag().as_deref().unwrap_or(Pool::UNTAGGED) == TAGS[tag].0)
}

impl Program {
    pub(super) fn tag(&self, tag: usize) -> Arena {
        self.pool.tag(TAGS[tag].0, TAGS[tag].1).unwrap()
    }

    fn sleepers(&self) -> Vec<bool> {
        self.live.iter().map(|live| live.block.is_asleep()).collect()
    }

    pub(super) fn nap(&mut self, nap: Nap) {
        match nap {
            Nap::Alloc { tag, stream, bytes } => {
                let arena = self.tag(tag);
                let block = self.risk(|this| arena.alloc(bytes, &this.streams[stream]));
                self.keep(block, stream, Request { bytes, alignment: 1, source: Source::Tag(tag) });
            }
            Nap::Capture { stream, sizes } => {
                let _route = self.tag(1).route_thread().unwrap();
                self.apply(Op::Capture { stream, sizes });
            }
            Nap::Sleep { tag } if self.bytes_to_save(tag) > self.most_saved => {}
            Nap::Sleep { tag } => self.change(tag, true),
            Nap::Wake { tag } => self.change(tag, false),
        }
    }

    fn bytes_to_save(&self, tag: Option<usize>) -> u64 {
        let kept = self.live.iter().filter(|live| is_in(live, tag) && !is_in(live, Some(1)));
        let graph = self.graph.as_ref().filter(|_| tag.is_none_or(|tag| tag == 2));
        kept.map(|live| live.block.len()).sum::<u64>() + graph.map_or(0, |(_, arena)| arena.held_bytes())
    }

    fn change(&mut self, tag: Option<usize>, to_sleep: bool) {
        let (_known, before) = (tag.map(|tag| self.tag(tag)), self.sleepers());
        #[allow(unsafe_code)]
        // SAFETY: the program leaves sleeping blocks and graphs alone.
        let done = self.risk(|this| unsafe {
            match (tag.map(|tag| [TAGS[tag].0]), to_sleep) {
                (None, true) => this.pool.sleep(),
                (None, false) => this.pool.wake(),
                (Some(names), true) => this.pool.sleep_tags(&names),
                (Some(names), false) => this.pool.wake_tags(&names),
            }
        });
        for (live, was_asleep) in self.live.iter_mut().zip(before) {
            let is_asleep = if done.is_some() && is_in(live, tag) { to_sleep } else { was_asleep };
            assert_eq!(live.block.is_asleep(), is_asleep);
            if is_asleep && is_in(live, Some(1)) {
                live.byte = 0;
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(24))]

    #[test]
    fn large_sleeps_lose_nothing(
        config in device(),
        ops in prop::collection::vec(prop_oneof![3 => op(), 1 => nap().prop_map(Op::Nap)], 20..80),
    ) {
        assert_clean(&run(config, Pool::scaled_down, &Config::default(), ops, |program| program.most_saved = 48 * MIB));
    }
}
