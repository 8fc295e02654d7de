//! Python's pickle, protocols 2 to 5, read as plain data. Nothing in it is ever run.
//!
//! Values lie in flat tables and refer to each other by number, so a reference to the memo copies nothing, and
//! neither reading nor dropping recurses.

use std::cell::Cell;
use std::io::{self, BufRead, ErrorKind, Read};

const DEEPEST: usize = 64;
const MOST_VALUES: usize = 64_000_000;
/// Members of lists, tuples and dictionaries, in all.
const MOST_MEMBERS: usize = 400_000_000;
const TALLEST_STACK: usize = 16_000_000;
const LONGEST_STRING: u64 = 16 << 20;
/// How many times over the members may be visited, through references that share them.
const MOST_EXPANSION: usize = 32;
const ANY_EXPANSION_UP_TO: usize = 4_000_000;

type Id = u32;
/// The one value that stands for all that a snapshot has no use for, such as floats and negative numbers.
const OTHER: Id = 0;
const UNSET: Id = Id::MAX;

#[derive(Clone, Copy)]
enum Node {
    Other,
    Number(u64),
    /// A range of `text`.
    Text(u32, u32),
    /// An index into `members`, and the depth. A dictionary has keys and values in turn.
    Group {
        is_dict: bool,
        index: u32,
        depth: u8,
    },
}

#[derive(Default)]
pub(super) struct Pickle {
    nodes: Vec<Node>,
    members: Vec<Vec<Id>>,
    member_count: usize,
    text: Vec<u8>,
    root: Id,
    visited: Cell<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    pickle: &'a Pickle,
    /// The same for every reference to one value.
    pub id: Id,
}

impl<'a> Value<'a> {
    fn node(self) -> Node {
        self.pickle.nodes[self.id as usize]
    }

    pub fn number(self) -> Option<u64> {
        if let Node::Number(number) = self.node() { Some(number) } else { None }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        if let Node::Text(start, end) = self.node() {
            Some(&self.pickle.text[start as usize..end as usize])
        } else {
            None
        }
    }

    fn members(self, of_dict: bool) -> Result<Option<&'a [Id]>, String> {
        let (pickle, Node::Group { is_dict, index, .. }) = (self.pickle, self.node()) else { return Ok(None) };
        let members = &pickle.members[index as usize];
        pickle.visited.set(pickle.visited.get() + members.len());
        if pickle.visited.get().saturating_sub(ANY_EXPANSION_UP_TO) / MOST_EXPANSION > pickle.member_count {
            return Err(format!(
                "shared references expand the pickle past the limit of {MOST_EXPANSION} times its size"
            ));
        }
        Ok((is_dict == of_dict).then_some(members))
    }

    /// The members, if it is a list or a tuple.
    pub fn list(self) -> Result<Option<impl ExactSizeIterator<Item = Self> + Clone + use<'a>>, String> {
        Ok(self.members(false)?.map(move |ids| ids.iter().map(move |&id| Self { id, ..self })))
    }

    /// The value for each of `keys`, if it is a dictionary.
    pub fn fields<const N: usize>(self, keys: [&str; N]) -> Result<Option<[Option<Self>; N]>, String> {
        let (Some(ids), mut found) = (self.members(true)?, [None; N]) else { return Ok(None) };
        for pair in ids.chunks_exact(2) {
            let key = Self { id: pair[0], ..self }.bytes();
            if let Some(at) = keys.iter().position(|wanted| key == Some(wanted.as_bytes())) {
                found[at] = Some(Self { id: pair[1], ..self });
            }
        }
        Ok(Some(found))
    }
}

struct Machine<R> {
    input: R,
    offset: u64,
    pickle: Pickle,
    stack: Vec<Id>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: Vec<Id>,
}

fn unreadable(error: io::Error) -> String {
    if error.kind() == ErrorKind::UnexpectedEof { "the file is cut off".into() } else { error.to_string() }
}

fn within(count: usize, most: usize, things: &str) -> Result<(), String> {
    if count > most { Err(format!("more than the limit of {most} {things}")) } else { Ok(()) }
}

/// The name of an opcode that would import, call or build something.
fn code_opcode(opcode: u8) -> Option<&'static str> {
    Some(match opcode {
        b'c' => "GLOBAL",
        0x93 => "STACK_GLOBAL",
        b'R' => "REDUCE",
        b'b' => "BUILD",
        b'i' => "INST",
        b'o' => "OBJ",
        0x81 | 0x92 => "NEWOBJ",
        0x82..=0x84 => "EXT",
        b'P' | b'Q' => "PERSID",
        _ => return None,
    })
}

impl<R: BufRead> Machine<R> {
    /// A little-endian number of `len` bytes, at most 8.
    fn number(&mut self, len: usize) -> Result<u64, String> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..len]).map_err(unreadable)?;
        self.offset += len as u64;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Adds to `text` a run of bytes that follows its length, and returns where it starts.
    fn run_of_bytes(&mut self, len_of_len: usize) -> Result<usize, String> {
        let (len, start) = (self.number(len_of_len)?, self.pickle.text.len());
        if len > LONGEST_STRING {
            return Err(format!("a string or number is longer than the limit of {LONGEST_STRING} bytes"));
        }
        let read = (&mut self.input).take(len).read_to_end(&mut self.pickle.text).map_err(unreadable)?;
        self.offset += len;
        if read as u64 == len { Ok(start) } else { Err(unreadable(ErrorKind::UnexpectedEof.into())) }
    }

    fn push(&mut self, id: Id) -> Result<(), String> {
        self.stack.push(id);
        within(self.stack.len(), TALLEST_STACK, "values waiting for their list")
    }

    fn push_new(&mut self, node: Node) -> Result<(), String> {
        self.pickle.nodes.push(node);
        within(self.pickle.nodes.len(), MOST_VALUES, "values")?;
        self.push(self.pickle.nodes.len() as Id - 1)
    }

    fn push_text(&mut self, len_of_len: usize) -> Result<(), String> {
        // The limit on the file's size keeps these within 32 bits.
        let start = self.run_of_bytes(len_of_len)?;
        self.push_new(Node::Text(start as u32, self.pickle.text.len() as u32))
    }

    fn push_long(&mut self, len_of_len: usize) -> Result<(), String> {
        let start = self.run_of_bytes(len_of_len)?;
        let bytes = &self.pickle.text[start..];
        let fits = bytes.last().is_none_or(|&top| top < 0x80) && bytes.iter().skip(8).all(|&byte| byte == 0);
        let number = bytes.iter().take(8).rfold(0, |number, &byte| number << 8 | u64::from(byte));
        self.pickle.text.truncate(start);
        if fits { self.push_new(Node::Number(number)) } else { self.push(OTHER) }
    }

    /// The stack's height without its top `count` values.
    fn below(&self, count: usize) -> Result<usize, String> {
        let height = self.stack.len().checked_sub(count).filter(|height| height >= self.marks.last().unwrap_or(&0));
        height.ok_or_else(|| "a value is missing".into())
    }

    fn top(&self) -> Result<Id, String> {
        Ok(self.stack[self.below(1)?])
    }

    fn close_mark(&mut self) -> Result<usize, String> {
        self.marks.pop().ok_or_else(|| "a mark is missing".into())
    }

    /// Moves the values above `height` into the group `target`.
    fn fill(&mut self, target: Id, height: usize, as_dict: bool) -> Result<(), String> {
        let (pickle, values) = (&mut self.pickle, &self.stack[height..]);
        let depth_of = |&id: &Id| if let Node::Group { depth, .. } = pickle.nodes[id as usize] { depth } else { 0 };
        let deepest = values.iter().map(depth_of).max().unwrap_or(0) + 1;
        within(deepest.into(), DEEPEST, "levels of nesting")?;
        pickle.member_count += values.len();
        within(pickle.member_count, MOST_MEMBERS, "members of lists and dictionaries")?;
        match &mut pickle.nodes[target as usize] {
            Node::Group { is_dict, index, depth } if *is_dict == as_dict && (!as_dict || values.len() % 2 == 0) => {
                *depth = deepest.max(*depth);
                pickle.members[*index as usize].extend(self.stack.drain(height..));
                Ok(())
            }
            _ => Err("values are added to something that cannot take them".into()),
        }
    }

    /// Moves the values above `height` into the group just below them.
    fn extend(&mut self, height: usize, as_dict: bool) -> Result<(), String> {
        let target = self.stack[self.below(self.stack.len() - height + 1)?];
        self.fill(target, height, as_dict)
    }

    /// Replaces the values above `height` with a new group of them.
    fn gather(&mut self, height: usize, is_dict: bool) -> Result<(), String> {
        self.push_new(Node::Group { is_dict, index: self.pickle.members.len() as u32, depth: 1 })?;
        self.pickle.members.push(Vec::new());
        let group = self.stack.pop().unwrap_or(OTHER);
        self.fill(group, height, is_dict)?;
        self.push(group)
    }

    fn remember(&mut self, key: u64) -> Result<(), String> {
        // Picklers count up from 0 or 1.
        if key > self.memo.len() as u64 + 256 {
            return Err(format!("memo entry {key} is out of order"));
        }
        let (key, top) = (key as usize, self.top()?);
        within(key, MOST_VALUES, "memo entries")?;
        self.memo.resize(self.memo.len().max(key + 1), UNSET);
        self.memo[key] = top;
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Result<(), String> {
        let id = self.memo.get(key as usize).filter(|&&id| id != UNSET);
        self.push(*id.ok_or_else(|| format!("memo entry {key} is missing"))?)
    }

    /// Reads an operand of `len` bytes for `action`.
    fn with(&mut self, len: usize, action: impl FnOnce(&mut Self, u64) -> Result<(), String>) -> Result<(), String> {
        let operand = self.number(len)?;
        action(self, operand)
    }

    fn step(&mut self, opcode: u8) -> Result<(), String> {
        let push_number = |it: &mut Self, number| it.push_new(Node::Number(number));
        match opcode {
            // PROTO and FRAME
            0x80 => self.with(1, |_, protocol| match protocol {
                2..=5 => Ok(()),
                _ => Err(format!("protocol {protocol} is not one of 2 to 5")),
            }),
            0x95 => self.number(8).map(drop),
            // None, False, True and floats
            b'N' | 0x89 => self.push(OTHER),
            0x88 => push_number(self, 1),
            b'G' => self.with(8, |it, _| it.push(OTHER)),
            // Integers
            b'K' => self.with(1, push_number),
            b'M' => self.with(2, push_number),
            b'J' => self.with(4, |it, bits| if bits >> 31 == 0 { push_number(it, bits) } else { it.push(OTHER) }),
            0x8a => self.push_long(1),
            0x8b => self.push_long(4),
            // Strings and bytes
            0x8c | b'U' | b'C' => self.push_text(1),
            b'X' | b'T' | b'B' => self.push_text(4),
            0x8d | 0x8e | 0x96 => self.push_text(8),
            // Lists, tuples and sets, which are all lists here, and dictionaries
            b']' | b')' | 0x8f | b'}' => self.gather(self.stack.len(), opcode == b'}'),
            0x85..=0x87 => self.gather(self.below(usize::from(opcode) - 0x84)?, false),
            b'l' | b't' | 0x91 | b'd' => self.close_mark().and_then(|height| self.gather(height, opcode == b'd')),
            b'a' => self.extend(self.below(1)?, false),
            b's' => self.extend(self.below(2)?, true),
            b'e' | 0x90 | b'u' => self.close_mark().and_then(|height| self.extend(height, opcode == b'u')),
            // MARK, POP, POP_MARK and DUP
            b'(' => {
                self.marks.push(self.stack.len());
                within(self.marks.len(), DEEPEST, "levels of nesting")
            }
            b'0' => self.below(1).map(|height| self.stack.truncate(height)),
            b'1' => self.close_mark().map(|height| self.stack.truncate(height)),
            b'2' => self.push(self.top()?),
            // The memo
            0x94 => self.remember(self.memo.len() as u64),
            b'q' => self.with(1, Self::remember),
            b'r' => self.with(4, Self::remember),
            b'h' => self.with(1, Self::recall),
            b'j' => self.with(4, Self::recall),
            _ => Err(match code_opcode(opcode) {
                Some(name) => format!("{name} would run code, and a snapshot is plain data; nothing was run"),
                None => format!("opcode {opcode:#04x} has no place in a snapshot"),
            }),
        }
    }
}

impl Pickle {
    pub fn read(input: impl BufRead) -> Result<Self, String> {
        let pickle = Self { nodes: vec![Node::Other], ..Self::default() };
        let mut machine = Machine { input, offset: 0, pickle, stack: Vec::new(), marks: Vec::new(), memo: Vec::new() };
        loop {
            let offset = machine.offset;
            let placed = |cause| format!("at byte {offset} of the pickle: {cause}");
            match machine.number(1).map_err(placed)? as u8 {
                b'.' => {
                    let root = machine.top().map_err(placed)?;
                    // Gzip compares its checksum only when it is read to the end.
                    machine.input.fill_buf().map_err(unreadable).map_err(placed)?;
                    return Ok(Self { root, ..machine.pickle });
                }
                opcode => machine.step(opcode).map_err(placed)?,
            }
        }
    }

    pub fn root(&self) -> Value<'_> {
        Value { pickle: self, id: self.root }
    }
}
