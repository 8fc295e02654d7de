//! The page that PyTorch's `trace_plot` and `segment_plot` write, which has the pickle in it as Base64.

use crate::trace::foreign::{ADVICE, first_text};
use base64::engine::general_purpose::STANDARD;
use base64::read::DecoderReader;
use std::io::{self, BufRead, BufReader, Read};

const KEY: &[u8] = b"\"base64\"";

pub(in crate::trace) fn is_page(head: &[u8]) -> bool {
    let text = String::from_utf8_lossy(head).to_ascii_lowercase();
    ["<!doctype html", "<html"].iter().any(|start| first_text(&text).starts_with(start))
}

/// Ends at the next quotation mark.
struct Quoted<R>(R);

impl<R: BufRead> Read for Quoted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ready = self.0.fill_buf()?;
        let count = ready.iter().take(buffer.len()).take_while(|&&byte| byte != b'"').count();
        buffer[..count].copy_from_slice(&ready[..count]);
        self.0.consume(count);
        Ok(count)
    }
}

pub(in crate::trace) fn pickle_in(mut page: impl BufRead) -> Result<impl BufRead, String> {
    let (mut matched, mut bytes) = (0, page.by_ref().bytes());
    while matched < KEY.len() {
        let byte = bytes.next().ok_or_else(|| format!("the web page has no snapshot in it: {ADVICE}"))?;
        let byte = byte.map_err(|error| error.to_string())?;
        matched = if byte == KEY[matched] { matched + 1 } else { usize::from(byte == KEY[0]) };
    }
    page.skip_until(b'"').map_err(|error| error.to_string())?;
    Ok(BufReader::new(DecoderReader::new(Quoted(page), &STANDARD)))
}
