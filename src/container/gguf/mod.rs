//! Reading and writing the GGUF header (versions 2 and 3, little-endian): metadata key-value pairs,
//! tensor infos, and the keys and file names of split GGUFs.

mod value;

use std::io::Read;
use std::sync::Arc;

pub(crate) use value::Value;
use value::{STRING, U16, U32, VALUE_BYTES};

use super::{
    Contents, Dtype, FilePlan, InputFile, MAX_HEADER, MAX_RANK, MAX_TENSORS, Metadata,
    StoredTensor, TensorEntry,
};
use crate::error::{Locate, Result, ensure, error};

const MAGIC: [u8; 4] = *b"GGUF";
const VERSION: u32 = 3;
const DEFAULT_ALIGNMENT: u64 = 32;

const ALIGNMENT: &str = "general.alignment";
/// The metadata key that gives the number of files in a split GGUF.
pub(crate) const SPLIT_COUNT: &str = "split.count";

/// The prefix of the key that holds a tensor's original shape, where ComfyUI-GGUF has reshaped it
/// to rows of 256. The tensor name follows.
pub(crate) const TRUE_SHAPE: &str = "comfy.gguf.orig_shape.";

/// One file's position among the parts of a split GGUF.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    /// The part's number, from 0.
    pub index: u16,
    pub count: u16,
    /// The number of tensors in all parts together.
    pub tensors: i32,
}

impl Split {
    /// This part's metadata, as `llama-gguf-split` writes it: only the first has the `model` keys.
    pub fn keys(self, model: &[(String, Value)]) -> Vec<(String, Value)> {
        let u16 = |number: u16| Value { ty: U16, bytes: number.to_le_bytes().into() };

        let split_keys = [
            ("split.no", u16(self.index)),
            (SPLIT_COUNT, u16(self.count)),
            ("split.tensors.count", Value::i32(self.tensors)),
        ];
        let model = model.iter().filter(|_| self.index == 0).cloned();
        model.chain(split_keys.map(|(key, value)| (key.into(), value))).collect()
    }

    pub fn file_name(self, stem: &str) -> String {
        format!("{stem}-{:05}-of-{:05}.gguf", self.index + 1, self.count)
    }

    /// The stem of a name like `stem-00001-of-00002.gguf`; `None` for any other name.
    pub fn stem_of(name: &str) -> Option<&str> {
        let (front, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = front.rsplit_once('-')?;
        [number, count].iter().all(|digits| digits.parse::<u16>().is_ok()).then_some(stem)
    }
}

pub(crate) fn read(file: &Arc<InputFile>) -> Result<Contents> {
    read_header(file).in_file(&file.path)
}

/// Reads the GGUF metadata that describes the model: all but the alignment and `split.*` keys.
pub(crate) fn read_keys(file: &InputFile) -> Result<Vec<(String, Value)>> {
    let read = || {
        let (mut header, Counts { keys, .. }) = start(file)?;
        (0..keys).map(|_| header.key()).collect::<Result<Vec<_>>>()
    };
    let mut keys = read().in_file(&file.path)?;
    keys.retain(|(key, _)| key != ALIGNMENT && !key.starts_with("split."));
    Ok(keys)
}

struct Counts {
    tensors: u64,
    keys: u64,
}

fn start(file: &InputFile) -> Result<(Parser<impl Read>, Counts)> {
    file.check_is_not_wrong_file_type()?;
    let mut header = Parser { reader: file.reader()?, position: 0, file_len: file.len };
    ensure!(
        header.array()? == MAGIC,
        InvalidFile,
        "is not a GGUF file: it does not start with `GGUF`"
    );
    let version = header.u32()?;
    ensure!(
        (2..=VERSION).contains(&version),
        Unsupported,
        "has GGUF version {version}; only little-endian versions 2 and 3 are read"
    );
    let counts = Counts { tensors: header.u64()?, keys: header.u64()? };
    let most = counts.tensors.max(counts.keys);
    ensure!(
        most <= MAX_TENSORS as u64,
        InvalidFile,
        "claims {most} tensors or keys; the limit is {MAX_TENSORS}"
    );
    Ok((header, counts))
}

fn read_header(file: &Arc<InputFile>) -> Result<Contents> {
    let (mut header, counts) = start(file)?;
    let mut alignment = DEFAULT_ALIGNMENT;
    let mut metadata = Metadata::new();
    for _ in 0..counts.keys {
        let (key, value) = header.key()?;
        match (key.as_str(), value.ty) {
            (ALIGNMENT, U32) => alignment = value.to_json().as_u64().unwrap_or(0),
            (SPLIT_COUNT, U16) => _ = metadata.insert(key, value.to_json().to_string()),
            _ if key.starts_with(TRUE_SHAPE) => {
                _ = metadata.insert(key, value.to_json().to_string())
            }
            _ => {}
        }
    }
    ensure!(
        alignment.is_power_of_two(),
        InvalidFile,
        "alignment {alignment} is not a power of two"
    );

    let mut tensors = Vec::new();
    for _ in 0..counts.tensors {
        let name = header.string()?;
        let (part, offset) = header.tensor(&name).in_tensor(&name)?;
        tensors.push(StoredTensor { part, file: file.clone(), offset });
    }
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.part.bytes()));
    let data_start = header.position.next_multiple_of(alignment);
    let mut end = header.position;
    for StoredTensor { part, offset, .. } in &mut tensors {
        *offset = offset.saturating_add(data_start);
        ensure!(*offset >= end, InvalidFile, "tensor `{}` overlaps the one before it", part.name);
        end = offset.saturating_add(part.bytes());
    }
    let actual = file.len;
    ensure!(
        end <= actual,
        InvalidFile,
        "is truncated: expected {end} bytes, found {actual}; download it again"
    );
    Ok(Contents { tensors, metadata })
}

struct Parser<R> {
    reader: R,
    position: u64,
    file_len: u64,
}

impl<R: Read> Parser<R> {
    /// Accounts for `len` more bytes, before any memory or time is spent on them.
    fn advance(&mut self, len: u64) -> Result<()> {
        let end = self.position.saturating_add(len);
        let actual = self.file_len;
        ensure!(
            end <= actual,
            InvalidFile,
            "is truncated or malformed: its header needs at least {end} bytes, but it has {actual}"
        );
        ensure!(
            end <= MAX_HEADER,
            InvalidFile,
            "its header exceeds the limit of {MAX_HEADER} bytes"
        );
        self.position = end;
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Appends `len` more bytes.
    fn copy(&mut self, len: u64, bytes: &mut Vec<u8>) -> Result<()> {
        self.advance(len)?;
        let start = bytes.len();
        bytes.resize(start + len as usize, 0);
        Ok(self.reader.read_exact(&mut bytes[start..])?)
    }

    fn string(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        self.u64().and_then(|len| self.copy(len, &mut bytes))?;
        String::from_utf8(bytes)
            .map_err(|cause| error!(InvalidFile, "a name is not UTF-8: {cause}"))
    }

    fn key(&mut self) -> Result<(String, Value)> {
        let key = self.string()?;
        let mut value = Value { ty: self.u32()?, bytes: Vec::new() };
        self.copy_values(value.ty, 1, 0, &mut value.bytes)?;
        Ok((key, value))
    }

    fn copy_values(&mut self, ty: u32, count: u64, depth: u32, bytes: &mut Vec<u8>) -> Result<()> {
        ensure!(depth < 8, InvalidFile, "its metadata nests arrays too deeply");
        let size = VALUE_BYTES.get(ty as usize);
        match *size.ok_or_else(|| error!(InvalidFile, "unknown metadata type {ty}"))? {
            0 if ty == STRING => (0..count).try_for_each(|_| {
                let len = self.u64()?;
                bytes.extend(len.to_le_bytes());
                self.copy(len, bytes)
            }),
            0 => (0..count).try_for_each(|_| {
                let ty = self.u32()?;
                let count = self.u64()?;
                bytes.extend(ty.to_le_bytes().into_iter().chain(count.to_le_bytes()));
                self.copy_values(ty, count, depth + 1, bytes)
            }),
            size => self.copy(count.saturating_mul(size), bytes),
        }
    }

    fn tensor(&mut self, name: &str) -> Result<(TensorEntry, u64)> {
        let rank = self.u32()?;
        ensure!(rank as usize <= MAX_RANK, InvalidFile, "has {rank} axes; the limit is {MAX_RANK}");
        let mut shape = Vec::new();
        for _ in 0..rank {
            // The innermost axis comes first.
            shape.insert(0, usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        }
        let id = self.u32()?;
        let dtype =
            Dtype::from_ggml_id(id).ok_or_else(|| error!(Unsupported, "unknown ggml type {id}"))?;
        let part = TensorEntry::new(name, dtype, shape);
        part.check()?;
        Ok((part, self.u64()?))
    }
}

/// Builds the header of a GGUF file, and assigns each tensor an aligned offset.
pub(crate) fn blueprint(parts: &[&TensorEntry], keys: &[(String, Value)]) -> Result<FilePlan> {
    let mut header = HeaderWriter(MAGIC.to_vec());
    header.u32(VERSION).len(parts.len()).len(keys.len());
    for (key, value) in keys {
        header.string(key).u32(value.ty).bytes(&value.bytes);
    }
    let mut offsets = Vec::new();
    let mut end = 0_u64;
    for part @ TensorEntry { name, dtype, shape } in parts {
        let id = dtype.ggml_id().ok_or_else(|| error!(Unsupported, "GGUF has no type {dtype}"));
        header.string(name).u32(shape.len() as u32);
        shape.iter().rev().fold(&mut header, |header, &len| header.len(len));
        header.u32(id.in_tensor(name)?).bytes(&end.to_le_bytes());
        offsets.push(end);
        end = (end + part.bytes()).next_multiple_of(DEFAULT_ALIGNMENT);
    }
    ensure!(
        header.0.len() as u64 <= MAX_HEADER,
        Unsupported,
        "the header would take {} bytes, and the limit is {MAX_HEADER}",
        header.0.len()
    );
    let data_start = (header.0.len() as u64).next_multiple_of(DEFAULT_ALIGNMENT);
    offsets.iter_mut().for_each(|offset| *offset += data_start);
    Ok(FilePlan { header: header.0, offsets, len: data_start + end })
}

struct HeaderWriter(Vec<u8>);

impl HeaderWriter {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn len(&mut self, len: usize) -> &mut Self {
        self.bytes(&(len as u64).to_le_bytes())
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.len(text.len()).bytes(text.as_bytes())
    }
}
