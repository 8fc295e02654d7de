//! Settings as people type them.

use crate::rig::*;
use ebbflow::{Amount, Bytes, Config, Device, Error, Mode, Pool};

#[test]
fn amounts_are_read_in_binary_and_decimal_units() {
    let sizes = [
        ("0", 0),
        ("4096", 4096),
        (" 512 mib ", 512 * MIB),
        ("2K", 2 * KIB),
        ("1.5GiB", 3 * GIB / 2),
        ("1.5GB", 1_500_000_000),
        ("18446744073709551615", u64::MAX),
    ];
    for (text, bytes) in sizes {
        assert_eq!(text.parse::<Amount>().unwrap(), Amount::Bytes(bytes), "{text}");
    }
    assert_eq!("12.5%".parse::<Amount>().unwrap(), Amount::Percent(12.5));
}

#[test]
fn a_bad_amount_is_refused_with_the_reason() {
    let unreadable = ["", "GiB", "-1", "1e9", "1.2.3M", "12 parsecs", "NaN"].map(|text| (text, "is not a size"));
    let others =
        [("0.8", "add a unit"), ("101%", "between"), ("18446744073709551616", "large"), ("99999999T", "large")];
    for (text, reason) in unreadable.into_iter().chain(others) {
        let message = text.parse::<Amount>().unwrap_err().to_string();
        assert!(message.contains(reason), "{text}: {message}");
    }
}

#[test]
fn byte_counts_are_shown_in_binary_units() {
    assert_eq!([1023, KIB, 3 * GIB / 2].map(|bytes| Bytes(bytes).to_string()), ["1023 B", "1.00 KiB", "1.50 GiB"]);
}

#[test]
fn every_setting_is_read_and_the_last_mention_counts() {
    let config: Config = " Limit = 1G, headroom=5%,reserve=2MiB,,max_idle=0,mode=CHUNKS,limit=2G,".parse().unwrap();
    assert_eq!((config.limit, config.headroom), (Some(Amount::Bytes(2 * GIB)), Some(Amount::Percent(5.0))));
    assert_eq!((config.reserve, config.max_idle), (Some(Amount::Bytes(2 * MIB)), Some(Amount::Bytes(0))));
    assert_eq!(config.mode, Some(Mode::Chunks));
    for text in ["", "limit=1G,limit=none,mode=off,mode=auto"] {
        assert_eq!(text.parse::<Config>().unwrap(), Config::default());
    }
}

#[test]
fn times_are_read_in_their_units() {
    for (text, millis) in [("500ms", 500), ("30s", 30_000), ("1.5 MIN", 90_000), ("2m", 120_000), ("1h", 3_600_000)] {
        assert_eq!(format!("idle_after={text}").parse::<Config>().unwrap().idle_after.unwrap().as_millis(), millis);
    }
}

#[test]
fn a_bad_setting_is_named_with_what_would_do() {
    let cases = [
        ("limt=1G", "limt", "limit, headroom"),
        ("limit", "limit", "key=value"),
        ("limit=1G,headroom=lots", "headroom", "512MiB"),
        ("idle_after=30", "idle_after", "30s"),
        ("idle_after=0s", "idle_after", "above zero"),
        ("idle_after=infs", "idle_after", "30s"),
        ("mode=fast", "mode", "chunks"),
        ("limit=1M,reserve=2M", "reserve", "limit"),
        ("mode=off,reserve=2M", "reserve", "off"),
    ];
    for (text, culprit, hint) in cases {
        let result = text.parse().and_then(|config| Pool::with_config(&Device::host(), &config));
        let named = matches!(&result, Err(Error::Setting { key, reason }) if key == culprit && reason.contains(hint));
        assert!(named, "{text}: {result:?}");
    }
}

#[test]
fn a_reserve_on_a_device_without_memory_is_refused() {
    let mut device = ebbflow::sim::SimConfig::default();
    device.memory = 0;
    let result = Pool::with_config(ebbflow::sim::Sim::new(device).device(), &"reserve=2M".parse().unwrap());
    assert!(matches!(result, Err(Error::OutOfMemory(_))), "{result:?}");
}
