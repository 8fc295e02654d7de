//! The memory that real workloads take on the simulator.
#![cfg(feature = "trace")]

use ebbflow::sim::{Sim, SimConfig};
use ebbflow::trace::{Event, Replay, Trace};
use ebbflow::{Amount, Config, Mode, Pool};

fn read(name: &str) -> Trace {
    Trace::read(format!("{}/../../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn pool(limit: Option<u64>, mode: Mode) -> (Sim, Pool) {
    let (mut device, mut config) = (SimConfig::default(), Config::default());
    (device.runs_at_once, config.limit, config.mode) = (true, limit.map(Amount::Bytes), Some(mode));
    let sim = Sim::new(device);
    let pool = Pool::with_config(sim.device(), &config).unwrap();
    (sim, pool)
}

/// `calls` is the most that the first pass may make, and `in_chunks` is a limit ÷ live that chunk mode must fit.
fn stays_tight(name: &str, most: f64, calls: u64, in_chunks: f64) {
    let (trace, (sim, free)) = (read(name), pool(None, Mode::Pages));
    // A real program's pool is never empty.
    let _kept = free.alloc(1, &sim.device().default_stream()).unwrap();
    let mut replay = Replay::new(&trace, &free, false).unwrap();
    let passes: Vec<_> = (0..50).map(|_| replay.pass().unwrap()).collect();
    let (stats, late) = (free.stats(), &passes[25..]);
    assert!(stats.peak_held_bytes as f64 <= most * stats.peak_live_bytes as f64, "{stats:?}");
    assert!(passes[0].driver_calls <= calls, "{:?}", passes[0]);
    match trace.streams() {
        1 => assert!(late.iter().all(|pass| pass.driver_calls == 0), "{late:?}"),
        _ => assert!(late.iter().map(|pass| pass.pages_remapped).sum::<u64>() <= passes[0].pages_remapped, "{late:?}"),
    }

    let times_live = |ratio| (stats.peak_live_bytes as f64 * ratio) as u64;
    for (limit, mode) in [(times_live(1.02) + (64 << 20), Mode::Pages), (times_live(in_chunks), Mode::Chunks)] {
        let (sim, limited) = pool(Some(limit), mode);
        Replay::new(&trace, &limited, true).unwrap().pass().unwrap();
        assert!(limited.stats().peak_held_bytes <= limit);
        assert_eq!(sim.faults(), []);
    }
}

macro_rules! traces {
    ($($name:ident $most:literal $calls:literal $in_chunks:literal)*) => {$(
        #[test]
        fn $name() {
            stays_tight(stringify!($name), $most, $calls, $in_chunks);
        }
    )*};
}

// The last column is what PyTorch's default allocator needs, or a little more.
traces! {
    bert_streams 1.17 8654 1.44
    gnn_sampled 1.03 3114 1.16
    gpt2_train 1.03 3963 1.14
    llama_generate 1.03 3671 1.16
    lora_varlen 1.03 3506 1.06
    resnet_train 1.03 1983 1.05
    vit_multiscale 1.03 3353 1.10
}

#[test]
fn a_step_that_repeats_makes_no_driver_call_after_the_third() {
    for name in ["gpt2_train", "resnet_train"] {
        let (trace, (_, pool)) = (read(name), pool(None, Mode::Pages));
        // Each has eight steps after its setup, so this is within the third.
        let (third, mut calls) = (trace.events().len() * 3 / 8, Vec::new());
        let watch = |done, _: &[_]| {
            calls.extend([third, trace.events().len()].contains(&done).then(|| pool.stats().driver_calls));
            std::ops::ControlFlow::Continue(())
        };
        Replay::new(&trace, &pool, false).unwrap().pass_watched(watch).unwrap();
        assert_eq!(calls[0], calls[1], "{name}");
    }
}

#[test]
fn gathering_dies_down_on_a_frameworks_streams_too() {
    let (trace, (sim, pool)) = (read("bert_streams"), pool(None, Mode::Pages));
    let strict = |_| sim.device().create_stream().unwrap().strict(std::num::NonZeroU8::MIN);
    let streams: Vec<_> = (0..trace.streams()).map(strict).collect();
    let pass = |_| {
        let (before, mut slots) = (pool.stats().pages_remapped, Vec::from_iter((0..trace.slots()).map(|_| None)));
        for event in trace.events() {
            match *event {
                Event::Alloc { slot, stream, bytes, .. } => {
                    slots[slot as usize] = Some(pool.alloc(bytes, &streams[stream as usize]).unwrap());
                }
                Event::Free { slot, .. } => slots[slot as usize] = None,
                _ => unreachable!(),
            }
        }
        pool.stats().pages_remapped - before
    };
    let remapped: Vec<u64> = (0..20).map(pass).collect();
    assert!(remapped[10..].iter().sum::<u64>() <= remapped[0], "{remapped:?}");
}
