//! What physical memory holds, kept as descriptions so that gigabytes cost nothing.

use super::spans::Spans;
use crate::backend::pattern;
use std::ops::Range;
use std::sync::Arc;

/// The physical ranges behind a range of addresses, in order.
pub(super) type Pieces = Vec<Range<u64>>;

/// `origin` is where the first byte of the data would lie, in wrapping arithmetic.
#[derive(Clone, PartialEq)]
pub(super) enum Content {
    Fill(u8),
    Repeat { word: [u8; 8], origin: u64 },
    Pattern { seed: u64, origin: u64 },
    Bytes { data: Arc<[u8]>, origin: u64 },
}

impl Default for Content {
    /// Fresh memory is not zero, so that a missing fill shows.
    fn default() -> Self {
        Self::Fill(0xCD)
    }
}

impl Content {
    fn moved(mut self, from: u64, to: u64) -> Self {
        if let Self::Repeat { origin, .. } | Self::Pattern { origin, .. } | Self::Bytes { origin, .. } = &mut self {
            *origin = origin.wrapping_sub(from).wrapping_add(to);
        }
        self
    }

    fn byte(&self, at: u64) -> u8 {
        match self {
            Self::Fill(byte) => *byte,
            Self::Repeat { word, origin } => word[at.wrapping_sub(*origin) as usize % 8],
            Self::Pattern { seed, origin } => {
                let offset = at.wrapping_sub(*origin);
                pattern::word(*seed, offset / 8)[offset as usize % 8]
            }
            Self::Bytes { data, origin } => data[at.wrapping_sub(*origin) as usize],
        }
    }
}

/// Contents by offset from the start of a range of addresses.
pub(super) type Image = Vec<(Range<u64>, Content)>;

pub(super) fn holds(image: &Image, expected: &Content) -> bool {
    image.iter().all(|(range, found)| match (found, expected) {
        (Content::Bytes { data, origin }, Content::Fill(byte)) => {
            let data = &data[range.start.wrapping_sub(*origin) as usize..][..(range.end - range.start) as usize];
            data.chunks(4096).all(|chunk| *chunk == [*byte; 4096][..chunk.len()])
        }
        _ => found == expected || range.clone().all(|at| found.byte(at) == expected.byte(at)),
    })
}

/// Writes out the bytes of an image.
///
/// # Safety
/// `to` must be valid for writing as many bytes as the image has.
pub(super) unsafe fn copy_out(image: &Image, to: *mut u8) {
    for (range, content) in image {
        let (start, len) = (range.start as usize, (range.end - range.start) as usize);
        // SAFETY: the range is within the image.
        unsafe {
            match content {
                Content::Fill(byte) => to.add(start).write_bytes(*byte, len),
                Content::Bytes { data, origin } => {
                    to.add(start).copy_from(data[range.start.wrapping_sub(*origin) as usize..][..len].as_ptr(), len);
                }
                _ => range.clone().for_each(|at| to.add(at as usize).write(content.byte(at))),
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Contents(Spans<Content>);

/// Each piece with its offset from the start of the first.
fn with_offsets(pieces: &Pieces) -> impl Iterator<Item = (u64, &Range<u64>)> {
    pieces.iter().scan(0, |next, piece| Some((std::mem::replace(next, *next + piece.end - piece.start), piece)))
}

impl Contents {
    pub fn read(&self, pieces: &Pieces) -> Image {
        let mut image = Image::new();
        for (offset, piece) in with_offsets(pieces) {
            for (range, content) in self.0.get(piece.clone()) {
                let start = range.start - piece.start + offset;
                image.push((start..start + (range.end - range.start), content.moved(piece.start, offset)));
            }
        }
        image
    }

    pub fn write(&mut self, pieces: &Pieces, image: &Image) {
        for (offset, piece) in with_offsets(pieces) {
            for (range, content) in image {
                let (start, end) = (range.start.max(offset), range.end.min(offset + (piece.end - piece.start)));
                if start < end {
                    let physical = start - offset + piece.start..end - offset + piece.start;
                    self.0.set(physical, content.clone().moved(offset, piece.start));
                }
            }
        }
    }

    pub fn forget(&mut self, range: Range<u64>) {
        self.0.clear(range);
    }
}
