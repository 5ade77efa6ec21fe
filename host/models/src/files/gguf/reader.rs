//! Decodes the values of a GGUF header. No count is believed until the file is seen to hold it.

use std::borrow::Cow;

use serde_json::Value;

use crate::files::limits::check_count;

/// What is wrong with the bytes; the caller adds the file's name.
pub(super) type Parsed<T> = Result<T, String>;

pub(super) const STRING: u32 = 8;
pub(super) const ARRAY: u32 = 9;
const MAX_NESTING: usize = 4;
const MAX_HEADER: usize = 64 << 20;
/// The bytes of a key or of a tensor's name.
const MAX_NAME: usize = 1 << 10;

/// A position in a file's bytes.
#[derive(Clone)]
pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    pub(super) position: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position }
    }

    pub(super) fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        let cut =
            || format!("cut short: its header goes on past the file's {} bytes", self.bytes.len());
        let taken = self.bytes[self.position..].get(..len).ok_or_else(cut)?;
        self.position += len;
        if self.position > MAX_HEADER {
            return Err(format!("its header is larger than the limit, {} MiB", MAX_HEADER >> 20));
        }
        Ok(taken)
    }

    pub(super) fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    pub(super) fn u32(&mut self) -> Parsed<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Parsed<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    /// A count of `things` that take at least `size` bytes each.
    pub(super) fn count(&mut self, things: &str, size: usize) -> Parsed<usize> {
        let count = self.u64()?;
        let left = self.bytes.len() - self.position;
        usize::try_from(count).ok().filter(|&count| count <= left / size).ok_or_else(|| {
            format!("cut short or damaged: its header announces {count} {things}, but only {left} bytes follow")
        })
    }

    pub(super) fn string(&mut self) -> Parsed<Cow<'a, str>> {
        self.string_bytes().map(String::from_utf8_lossy)
    }

    pub(super) fn name(&mut self) -> Parsed<Cow<'a, str>> {
        let bytes = self.string_bytes()?;
        check_count(bytes.len(), MAX_NAME, "bytes in a name")?;
        Ok(String::from_utf8_lossy(bytes))
    }

    fn string_bytes(&mut self) -> Parsed<&'a [u8]> {
        let len = self.count("bytes of text", 1)?;
        self.take(len)
    }

    /// A value of any type but an array.
    pub(super) fn scalar(&mut self, kind: u32) -> Parsed<Value> {
        // JSON has no infinity or NaN. As text they still show in the error of whoever reads them.
        let float =
            |x: f64| if x.is_finite() { Value::from(x) } else { Value::from(x.to_string()) };
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => float(f32::from_le_bytes(self.fixed()?).into()),
            7 => match self.fixed()? {
                [flag @ (0 | 1)] => (flag == 1).into(),
                [other] => return Err(format!("damaged: its metadata has a bool of {other}")),
            },
            STRING => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => float(f64::from_le_bytes(self.fixed()?)),
            _ => return Err(unknown_type(kind)),
        })
    }

    /// The start of an array: its elements' type and their number.
    pub(super) fn array(&mut self) -> Parsed<(u32, usize)> {
        let kind = self.u32()?;
        Ok((kind, self.count("array elements", smallest_size(kind)?)?))
    }

    /// A short array of numbers, such as one for each layer. Any other stands as its length.
    pub(super) fn short_array(&mut self) -> Parsed<Value> {
        const SHORT: usize = 256;

        let start = self.position;
        match self.array()? {
            (kind, len @ ..=SHORT) if kind != STRING && kind != ARRAY => {
                (0..len).map(|_| self.scalar(kind)).collect()
            }
            _ => {
                self.position = start;
                Ok(format!("[{} values]", self.skip_array(0)?).into())
            }
        }
    }

    /// Steps over a value and its type.
    pub(super) fn skip_value(&mut self) -> Parsed<()> {
        match self.u32()? {
            STRING => self.string_bytes().map(drop),
            ARRAY => self.skip_array(0).map(drop),
            kind => self.take(smallest_size(kind)?).map(drop),
        }
    }

    /// Steps over an array that lies `depth` arrays deep, and gives its length.
    fn skip_array(&mut self, depth: usize) -> Parsed<usize> {
        if depth == MAX_NESTING {
            return Err(format!("its metadata nests arrays more than {MAX_NESTING} deep"));
        }
        let (kind, len) = self.array()?;
        match kind {
            STRING => (0..len).try_for_each(|_| self.string_bytes().map(drop))?,
            ARRAY => (0..len).try_for_each(|_| self.skip_array(depth + 1).map(drop))?,
            _ => drop(self.take(len * smallest_size(kind)?)?),
        }
        Ok(len)
    }
}

/// The bytes in a number, an empty string or an empty array.
fn smallest_size(kind: u32) -> Parsed<usize> {
    const SIZES: [usize; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];
    SIZES.get(kind as usize).copied().ok_or_else(|| unknown_type(kind))
}

fn unknown_type(kind: u32) -> String {
    format!("damaged: its metadata has a value of the unknown type {kind}")
}
