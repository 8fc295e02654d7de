//! A log's values, as RMM writes them or a spreadsheet rewrites them.

use super::origins::clip;

/// What locales put between thousands. The last is a no-break space in an encoding other than UTF-8.
const GROUPERS: [char; 8] = [',', '.', ' ', '\'', '\u{a0}', '\u{202f}', '\u{2019}', '\u{fffd}'];
const MICROS_PER_DAY: u64 = 86_400_000_000;

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Reads sizes, and learns from them how the file groups digits.
#[derive(Default)]
pub(super) struct Sizes {
    /// A mark that is known to stand between thousands.
    pub grouper: Option<char>,
    /// Whether a size has had fewer digits written than it has.
    pub rounded: bool,
}

impl Sizes {
    pub fn read(&mut self, value: &str) -> Result<u64, String> {
        if let Ok(bytes) = value.parse() {
            return Ok(bytes);
        }
        let bytes = if value.contains(['e', 'E']) { self.exponent(value) } else { self.grouped(value)? };
        bytes.ok_or_else(|| format!("the size {:?} is not a whole number of bytes", clip(value)))
    }

    fn exponent(&mut self, value: &str) -> Option<u64> {
        let number: f64 = value.replace(',', ".").parse().ok()?;
        let bytes = Some(number as u64).filter(|&bytes| bytes as f64 == number && bytes < 1 << 53)?;
        let written = value.bytes().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e')).filter(u8::is_ascii_digit);
        self.rounded |= written.count() < bytes.to_string().len();
        Some(bytes)
    }

    fn grouped(&mut self, value: &str) -> Result<Option<u64>, String> {
        let mut whole = value;
        if let Some((before, zeros)) = value.rsplit_once(['.', ','])
            && zeros.bytes().all(|byte| byte == b'0')
        {
            let mark = char::from(value.as_bytes()[before.len()]);
            let is_group = zeros.len() == 3 && (before.contains(mark) || self.grouper == Some(mark));
            if !is_group && zeros.len() == 3 && before.len() <= 3 && is_digits(before) {
                return Err(format!(
                    "the size {value:?} may be {before} or {before}000 bytes: save the column as plain digits"
                ));
            }
            whole = if is_group { value } else { before };
        }
        let Some(mark) = whole.chars().find(|mark| GROUPERS.contains(mark)) else { return Ok(whole.parse().ok()) };
        let fits =
            |(index, group): (usize, &str)| is_digits(group) && (group.len() == 3 || index == 0 && group.len() < 3);
        if whole.starts_with('0') || !whole.split(mark).enumerate().all(fits) {
            return Ok(None);
        }
        self.grouper = Some(mark);
        Ok(whole.replace(mark, "").parse().ok())
    }
}

/// A pointer or stream handle. Both are hexadecimal, with or without `0x`.
pub(super) fn handle(column: &str, value: &str) -> Result<u64, String> {
    let digits = value.strip_prefix("0x").or(value.strip_prefix("0X")).unwrap_or(value);
    u64::from_str_radix(digits, 16).or_else(|_| {
        // A spreadsheet takes the null stream for a number, and may give it decimals.
        let is_null = value.eq_ignore_ascii_case("(nil)") || value.replace(',', ".").parse() == Ok(0.0);
        is_null.then_some(0).ok_or_else(|| format!("the {column} {:?} is not a hexadecimal number", clip(value)))
    })
}

/// `HH:MM:SS.ffffff` in microseconds, on the day that puts it nearest to `before` or later.
pub(super) fn time(value: &str, before: u64) -> Option<u64> {
    let mut parts = value.splitn(3, ':');
    let (hours, minutes): (u8, u8) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let seconds =
        parts.next()?.replace(',', ".").parse::<f64>().ok().filter(|seconds| (0.0..61.0).contains(seconds))?;
    let of_day = (u64::from(hours) * 60 + u64::from(minutes)) * 60_000_000 + f64::round(seconds * 1e6) as u64;
    // Threads log slightly out of order, which is no new day.
    let days = before.saturating_sub(of_day + 60_000_000).div_ceil(MICROS_PER_DAY);
    Some(of_day + days * MICROS_PER_DAY)
}
