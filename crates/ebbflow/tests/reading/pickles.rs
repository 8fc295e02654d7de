//! A small pickler for the other tests, and what the reader makes of pickles that are no snapshots.

use super::*;

pub type Item = Vec<u8>;

pub fn number(value: u64) -> Item {
    [&[0x8a, 9][..], &value.to_le_bytes(), &[0]].concat()
}

pub fn text(value: &str) -> Item {
    [&b"X"[..], &(value.len() as u32).to_le_bytes(), value.as_bytes()].concat()
}

pub fn list(items: &[Item]) -> Item {
    [b"](", &items.concat()[..], b"e"].concat()
}

pub fn dict(pairs: &[(&str, Item)]) -> Item {
    let pairs: Vec<Item> = pairs.iter().map(|(key, value)| [text(key), value.clone()].concat()).collect();
    [b"}(", &pairs.concat()[..], b"u"].concat()
}

pub fn pickle(item: impl AsRef<[u8]>) -> Vec<u8> {
    [b"\x80\x02", item.as_ref(), b"."].concat()
}

#[test]
fn a_pickle_that_would_run_code_is_refused_by_name() {
    assert_refused(pickle(b"cbuiltins\nprint\n)R"), "byte 2 of the pickle: GLOBAL would run code");
    assert_refused(pickle([text("builtins"), text("print"), vec![0x93]].concat()), "STACK_GLOBAL would run code");
    assert_refused(pickle(b"))R"), "REDUCE would run code");
}

#[test]
fn other_pickles_are_refused_with_their_cause() {
    assert_refused(pickle(dict(&[("weights", number(1))])), "not a PyTorch memory snapshot");
    assert_refused(pickle(dict(&[("segments", number(1))])), "\"segments\" is not a list");
    assert_refused(pickle(list(&[dict(&[("total_size", number(1))])])), "segment 0: \"address\" is missing");
    assert_refused(b"\x80\x06}.", "protocol 6");
    assert_refused(&sample("torch_snapshot.pickle")[..5000], "cut off");
    assert_refused(pickle(b"h\x05"), "memo entry 5 is missing");
    assert_refused(pickle(b"](a"), "a value is missing");
}

#[test]
fn pickles_past_the_limits_are_refused() {
    assert_refused(pickle(b"(".repeat(100_000)), "64 levels of nesting");
    assert_refused(pickle([b")".to_vec(), b"\x85".repeat(100_000)].concat()), "64 levels of nesting");
    assert_refused(pickle([b"]".repeat(100_000), b"a".repeat(99_999)].concat()), "64 levels of nesting");
    assert_refused(pickle(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"), "longer than the limit");
    assert_refused(pickle(b"]r\xff\xff\xff\xff"), "out of order");
}

#[test]
fn shared_references_are_read_once_or_refused() {
    let shared = |item: Item, key: u8| [item, vec![b'q', key], [b'h', key].repeat(20_000)].concat();
    let history = |entry| pickle(dict(&[("device_traces", list(&[list(&[shared(entry, 1)])]))]));
    let frames = list(&[shared(dict(&[("filename", text("a.py"))]), 0)]);
    let entry = [("action", text("alloc")), ("addr", number(1)), ("size", number(1)), ("frames", frames)];
    assert_eq!(read(history(dict(&entry))).unwrap().events().len(), 40_001);
    assert_refused(history(dict(&vec![("action", text("snapshot")); 20_000])), "shared references");
}

#[test]
fn a_list_that_holds_itself_is_harmless() {
    assert_refused(pickle(b"]q\x00h\x00a"), "segment 0: it is not a dictionary");
}
