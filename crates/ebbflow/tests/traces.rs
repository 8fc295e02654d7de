//! The memory that real workloads take on the simulator.
#![cfg(feature = "trace")]

use ebbflow::sim::{Sim, SimConfig};
use ebbflow::trace::{Replay, Trace};
use ebbflow::{Amount, Config, Pool};

fn read(name: &str) -> Trace {
    Trace::read(format!("{}/../../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn pool(limit: Option<u64>) -> (Sim, Pool) {
    let (mut device, mut config) = (SimConfig::default(), Config::default());
    (device.runs_at_once, config.limit) = (true, limit.map(Amount::Bytes));
    let sim = Sim::new(device);
    let pool = Pool::with_config(sim.device(), &config).unwrap();
    (sim, pool)
}

/// `held_mib` and `calls` are the most that the first pass may take.
fn stays_tight(name: &str, most: f64, held_mib: u64, calls: u64) {
    let (trace, (_, free)) = (read(name), pool(None));
    let ratio = || free.stats().peak_held_bytes as f64 / free.stats().peak_live_bytes as f64;
    let mut replay = Replay::new(&trace, &free, false).unwrap();
    let mut last = replay.pass().unwrap();
    let first = ratio();
    assert!(free.stats().peak_held_bytes <= held_mib << 20 && last.driver_calls <= calls, "{:?}", free.stats());
    for _ in 1..50 {
        last = replay.pass().unwrap();
    }
    assert!(first <= most && ratio() <= first + 0.01, "{first} at first and {} at last", ratio());
    assert_eq!(last.pages_remapped, 0);
    assert!(last.driver_calls == 0 || trace.streams() > 1);

    let limit = (free.stats().peak_live_bytes as f64 * 1.02) as u64 + (64 << 20);
    let (sim, limited) = pool(Some(limit));
    Replay::new(&trace, &limited, true).unwrap().pass().unwrap();
    assert!(limited.stats().peak_held_bytes <= limit);
    assert_eq!(sim.faults(), []);
}

macro_rules! traces {
    ($($name:ident $most:literal $held_mib:literal $calls:literal)*) => {$(
        #[test]
        fn $name() {
            stays_tight(stringify!($name), $most, $held_mib, $calls);
        }
    )*};
}

traces! {
    bert_streams 1.06 2426 8654
    gnn_sampled 1.03 12228 3114
    gpt2_train 1.03 12778 3963
    llama_generate 1.03 5770 3671
    lora_varlen 1.03 7628 3506
    resnet_train 1.03 5770 1983
    vit_multiscale 1.03 11218 3353
}

#[test]
fn a_step_that_repeats_makes_no_driver_call_after_the_third() {
    for name in ["gpt2_train", "resnet_train"] {
        let (trace, (_, pool)) = (read(name), pool(None));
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
