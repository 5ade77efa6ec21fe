//! GGUF files, versions 2 and 3, whole or split into parts.
//!
//! ```text
//! "GGUF" | version | tensor count | key count | keys and values | tensor table | padding | data
//! ```

mod reader;
mod writer;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use opdock::DType;
use serde_json::Map;

use self::reader::{ARRAY, Parsed, Reader, STRING};
pub(crate) use self::writer::Header;
use super::limits::{MAX_PARTS, MAX_TENSORS, check_count};
use super::{Foreign, Settings, StoredTensor, Tensors, disk};
use crate::error::{Error, InFile, Result};

const DEFAULT_ALIGNMENT: usize = 32;
const MAX_ALIGNMENT: usize = 1 << 21;
const QUANTISATION_VERSION: usize = 2;
const MAX_KEYS: usize = 1 << 12;
const MAX_RANK: u32 = 4;
/// The longest array that is decoded. The largest vocabularies have half a million merges.
const MAX_ARRAY: usize = 1 << 22;
/// The least that a key with its value, and a row of the tensor table, can take.
const KEY_BYTES: usize = 13;
const TENSOR_BYTES: usize = 24;

/// The metadata arrays. Long ones stay in the file until they are asked for: a vocabulary is
/// large, and most commands need none.
pub(crate) struct Arrays {
    path: PathBuf,
    file: Arc<Mmap>,
    positions: HashMap<String, usize>,
    /// Every key, and where its value's type and bytes lie.
    entries: Vec<(String, Range<usize>)>,
    alignment: usize,
}

/// A parsed file, or all the parts of a split one.
pub(crate) struct Gguf {
    pub(crate) settings: Settings,
    pub(crate) arrays: Arrays,
    pub(crate) tensors: Tensors,
    /// The other tensors, each with the name of its type, which opdock does not read.
    pub(crate) foreign: Foreign,
}

impl Gguf {
    /// Opens a file. If it is one part of a split model, opens the others too.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let whole = Self::open_parts(path)?;
        // A later version may lay out the blocks of a dtype differently.
        let version = whole.settings.get::<usize>("general.quantization_version")?;
        if let Some(version) = version.filter(|&version| version > QUANTISATION_VERSION)
            && whole.tensors.values().any(|tensor| tensor.dtype.is_block())
        {
            return Err(whole.settings.error(format!(
                "general.quantization_version is {version}; opdock reads {QUANTISATION_VERSION}"
            )));
        }
        Ok(whole)
    }

    fn open_parts(path: &Path) -> Result<Self> {
        let given = Self::open_part(path)?;
        let count = given.settings.get::<usize>("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Ok(given);
        }
        check_count(count, MAX_PARTS, "parts").in_file(path)?;
        let names = path.file_name().and_then(|name| part_names(name.to_str()?));
        let names = names.filter(|names| names.len() == count).ok_or_else(|| {
            Error::file(
                path,
                format!(
                    "one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"
                ),
            )
        })?;
        let open = |name: &String| match path.with_file_name(name) {
            part if part.exists() => Self::open_part(&part),
            part => Err(Error::file(
                &part,
                format!("this part of a model split into {count} is missing"),
            )),
        };
        let mut whole = open(&names[0])?;
        for name in &names[1..] {
            let part = open(name)?;
            for (name, kind) in part.foreign {
                insert_once(&mut whole.foreign, name, kind).in_file(path)?;
            }
            for (name, tensor) in part.tensors {
                insert_once(&mut whole.tensors, name, tensor).in_file(path)?;
            }
            let count = whole.tensors.len() + whole.foreign.len();
            check_count(count, MAX_TENSORS, "tensors").in_file(path)?;
        }
        Ok(whole)
    }

    fn open_part(path: &Path) -> Result<Self> {
        let file = disk::map(path)?;
        let mut reader = Reader::new(&file, 0);
        let (tensor_count, key_count) = read_preamble(&mut reader).in_file(path)?;
        skim(reader.clone(), key_count, tensor_count).in_file(path)?;
        let mut settings = Settings { path: path.to_owned(), values: Map::new() };
        let mut arrays = Arrays {
            path: path.to_owned(),
            file: Arc::clone(&file),
            positions: HashMap::new(),
            entries: Vec::new(),
            alignment: DEFAULT_ALIGNMENT,
        };
        for _ in 0..key_count {
            read_key(&mut reader, &mut settings, &mut arrays).in_file(path)?;
        }
        let alignment = settings.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !(8..=MAX_ALIGNMENT).contains(&alignment) || !alignment.is_multiple_of(8) {
            let cause = format!(
                "general.alignment is {alignment}, not a multiple of 8 from 8 to {MAX_ALIGNMENT}"
            );
            return Err(settings.error(cause));
        }
        arrays.alignment = alignment;
        let (tensors, foreign) =
            read_tensors(&mut reader, tensor_count, alignment, &file).in_file(path)?;
        Ok(Self { settings, arrays, tensors, foreign })
    }
}

impl Arrays {
    /// The array of strings at `key`; empty if there is none.
    pub(crate) fn strings(&self, key: &str) -> Result<Vec<Cow<'_, str>>> {
        self.decode(key, |reader, kind| match kind {
            STRING => reader.string(),
            _ => Err(format!("{key} must hold text")),
        })
    }

    /// The array of numbers at `key`; empty if there is none.
    pub(crate) fn numbers(&self, key: &str) -> Result<Vec<f64>> {
        self.decode(key, |reader, kind| {
            let value = reader.scalar(kind)?;
            let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
            number.ok_or_else(|| format!("{key} must hold numbers"))
        })
    }

    fn decode<'a, T>(
        &'a self,
        key: &str,
        element: impl Fn(&mut Reader<'a>, u32) -> Parsed<T>,
    ) -> Result<Vec<T>> {
        let Some(&position) = self.positions.get(key) else { return Ok(Vec::new()) };
        let mut reader = Reader::new(&self.file, position);
        let (kind, len) = reader.array().in_file(&self.path)?;
        check_count(len, MAX_ARRAY, &format!("values in {key}")).in_file(&self.path)?;
        (0..len).map(|_| element(&mut reader, kind)).collect::<Parsed<_>>().in_file(&self.path)
    }
}

/// The names of all the parts, if `name` is like `stem-00002-of-00003.gguf`.
pub(crate) fn part_names(name: &str) -> Option<Vec<String>> {
    let (numbered, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = numbered.rsplit_once('-')?;
    let is_number =
        |digits: &str| digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let parts = count
        .parse::<usize>()
        .ok()
        .filter(|&parts| parts > 0 && is_number(count) && is_number(index))?;
    Some((1..=parts).map(|part| format!("{stem}-{part:05}-of-{count}.gguf")).collect())
}

/// Checks the signature and the version, and gives the numbers of tensors and of keys.
fn read_preamble(reader: &mut Reader) -> Parsed<(usize, usize)> {
    if reader.fixed().ok() != Some(*b"GGUF") {
        return Err(
            "not a GGUF file; a model is a GGUF file or a folder with config.json and safetensors"
                .into(),
        );
    }
    match reader.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 1..=3) => {
            return Err("a big-endian GGUF file; opdock reads little-endian ones".into());
        }
        version => return Err(format!("GGUF version {version}; opdock reads versions 2 and 3")),
    }
    let tensors = check_count(reader.count("tensors", TENSOR_BYTES)?, MAX_TENSORS, "tensors")?;
    let keys = check_count(reader.count("metadata keys", KEY_BYTES)?, MAX_KEYS, "metadata keys")?;
    Ok((tensors, keys))
}

/// Walks the header and keeps nothing, so that one past a limit costs no memory.
fn skim(mut reader: Reader, keys: usize, tensors: usize) -> Parsed<()> {
    for _ in 0..keys {
        reader.name()?;
        reader.skip_value()?;
    }
    (0..tensors).try_for_each(|_| {
        let name = reader.name()?;
        let rank = read_rank(&mut reader, &name)?;
        // The extents, the type and the offset.
        reader.take(8 * rank as usize + 4 + 8).map(drop)
    })
}

fn read_rank(reader: &mut Reader, name: &str) -> Parsed<u32> {
    match reader.u32()? {
        rank @ ..=MAX_RANK => Ok(rank),
        rank => {
            Err(format!("damaged: tensor {name:.80} has {rank} axes, and GGUF allows {MAX_RANK}"))
        }
    }
}

fn read_key(reader: &mut Reader, settings: &mut Settings, arrays: &mut Arrays) -> Parsed<()> {
    let key = reader.name()?.into_owned();
    if settings.values.contains_key(&key) {
        return Err(format!("damaged: there are two keys named {key:.80}"));
    }
    let start = reader.position;
    let value = match reader.u32()? {
        ARRAY => {
            arrays.positions.insert(key.clone(), reader.position);
            reader.short_array()?
        }
        kind => reader.scalar(kind)?,
    };
    arrays.entries.push((key.clone(), start..reader.position));
    settings.values.insert(key, value);
    Ok(())
}

fn read_tensors(
    reader: &mut Reader,
    count: usize,
    alignment: usize,
    file: &Arc<Mmap>,
) -> Parsed<(Tensors, Foreign)> {
    let mut foreign = Foreign::new();
    let rows = (0..count).filter_map(|_| read_tensor(reader, file, &mut foreign).transpose());
    let table = rows.collect::<Parsed<Vec<_>>>()?;
    let data = reader.position.next_multiple_of(alignment);
    let mut tensors = Tensors::new();
    let mut end = 0;
    for (name, mut tensor) in table {
        if !tensor.offset.is_multiple_of(alignment) {
            return Err(format!(
                "damaged: tensor {name:.80} starts at {}, which is no multiple of {alignment}",
                tensor.offset
            ));
        }
        tensor.offset = tensor.offset.saturating_add(data);
        end = end.max(tensor.offset.saturating_add(tensor.len));
        insert_once(&mut tensors, name, tensor)?;
    }
    if end > file.len() {
        return Err(format!(
            "cut short: its tensors need {end} bytes, but it has {}; download it again",
            file.len()
        ));
    }
    Ok((tensors, foreign))
}

/// One row of the table. The offset still counts from the start of the data.
fn read_tensor(
    reader: &mut Reader,
    file: &Arc<Mmap>,
    foreign: &mut Foreign,
) -> Parsed<Option<(String, StoredTensor)>> {
    let name = reader.name()?.into_owned();
    let rank = read_rank(reader, &name)?;
    let mut size = || reader.u64().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
    let mut shape = (0..rank).map(|_| size()).collect::<Parsed<Vec<_>>>()?;
    shape.reverse(); // GGUF lists the innermost extent first.
    let code = reader.u32()?;
    let offset = usize::try_from(reader.u64()?).unwrap_or(usize::MAX);
    let Some(dtype) = DType::from_code(code) else {
        return insert_once(foreign, name, foreign_type(code)).map(|()| None);
    };
    let len = super::byte_len(dtype, &shape).ok_or_else(|| {
        format!("damaged: tensor {name:.80} cannot be {dtype} with the shape {shape:?}")
    })?;
    Ok(Some((
        name,
        StoredTensor { dtype, shape, file: Arc::clone(file), offset, len, scales: None },
    )))
}

fn insert_once<T>(tensors: &mut BTreeMap<String, T>, name: String, tensor: T) -> Parsed<()> {
    if tensors.contains_key(&name) {
        return Err(format!("damaged: there are two tensors named {name:.80}"));
    }
    tensors.insert(name, tensor);
    Ok(())
}

fn foreign_type(code: u32) -> String {
    let name = match code {
        9 => "q8_1",
        15 => "q8_k",
        16 => "iq2_xxs",
        17 => "iq2_xs",
        18 => "iq3_xxs",
        19 => "iq1_s",
        21 => "iq3_s",
        22 => "iq2_s",
        24 => "i8",
        25 => "i16",
        28 => "f64",
        29 => "iq1_m",
        34 => "tq1_0",
        35 => "tq2_0",
        _ => return format!("unknown type {code}"),
    };
    format!("type {name} ({code})")
}
