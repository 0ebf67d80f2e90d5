//! The GGUF header, versions 2 and 3, little-endian.

use std::io::{self, Read};
use std::sync::Arc;

use super::{
    Blueprint, Contents, Dtype, InputFile, MAX_HEADER, MAX_RANK, MAX_TENSORS, Metadata, Part,
    Stored,
};
use crate::error::{Locate, Result, ensure, error};

const MAGIC: [u8; 4] = *b"GGUF";
const VERSION: u32 = 3;
const DEFAULT_ALIGNMENT: u64 = 32;

// The ids of the value types.
const U16: u32 = 2;
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The size of a value, by the id of its type; 0 for strings and arrays.
const VALUE_BYTES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];

/// The key whose presence says that the tensors go on in other files.
pub(crate) const SPLIT_COUNT: &str = "split.count";

pub(crate) fn read(file: &Arc<InputFile>) -> Result<Contents> {
    read_header(file).in_file(&file.path)
}

fn read_header(file: &Arc<InputFile>) -> Result<Contents> {
    file.check_is_not_an_impostor()?;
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
    let (tensor_count, key_count) = (header.u64()?, header.u64()?);
    let most = tensor_count.max(key_count);
    ensure!(
        most <= MAX_TENSORS as u64,
        InvalidFile,
        "claims {most} tensors or keys; the limit is {MAX_TENSORS}"
    );

    let (mut alignment, mut metadata) = (DEFAULT_ALIGNMENT, Metadata::new());
    for _ in 0..key_count {
        match (header.string()?.as_str(), header.u32()?) {
            ("general.alignment", U32) => alignment = header.u32()?.into(),
            (SPLIT_COUNT, U16) => {
                metadata
                    .insert(SPLIT_COUNT.into(), u16::from_le_bytes(header.array()?).to_string());
            }
            (_, ty) => header.skip_values(ty, 1, 0)?,
        }
    }
    ensure!(
        alignment.is_power_of_two(),
        InvalidFile,
        "alignment {alignment} is not a power of two"
    );

    let mut tensors = Vec::new();
    for _ in 0..tensor_count {
        let name = header.string()?;
        let (part, offset) = header.tensor(&name).in_tensor(&name)?;
        tensors.push(Stored { part, file: file.clone(), offset });
    }
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.part.bytes()));
    let data_start = header.position.next_multiple_of(alignment);
    let mut end = header.position;
    for Stored { part, offset, .. } in &mut tensors {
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
        let (end, actual) = (self.position.saturating_add(len), self.file_len);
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

    fn string(&mut self) -> Result<String> {
        let len = self.u64()?;
        self.advance(len)?;
        let mut bytes = vec![0; len as usize];
        self.reader.read_exact(&mut bytes)?;
        String::from_utf8(bytes)
            .map_err(|cause| error!(InvalidFile, "a name is not UTF-8: {cause}"))
    }

    fn skip(&mut self, len: u64) -> Result<()> {
        self.advance(len)?;
        io::copy(&mut self.reader.by_ref().take(len), &mut io::sink())?;
        Ok(())
    }

    fn skip_values(&mut self, ty: u32, count: u64, depth: u32) -> Result<()> {
        ensure!(depth < 8, InvalidFile, "its metadata nests arrays too deeply");
        let size = VALUE_BYTES.get(ty as usize);
        match *size.ok_or_else(|| error!(InvalidFile, "unknown metadata type {ty}"))? {
            0 if ty == STRING => {
                (0..count).try_for_each(|_| self.u64().and_then(|len| self.skip(len)))
            }
            0 => (0..count).try_for_each(|_| {
                let (ty, count) = (self.u32()?, self.u64()?);
                self.skip_values(ty, count, depth + 1)
            }),
            size => self.skip(count.saturating_mul(size)),
        }
    }

    fn tensor(&mut self, name: &str) -> Result<(Part, u64)> {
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
        let part = Part::new(name, dtype, shape);
        part.check()?;
        Ok((part, self.u64()?))
    }
}

/// A metadata value.
pub(crate) enum Value {
    U32(u32),
    F32(f32),
    Bool(bool),
    String(String),
    Strings(Vec<String>),
    I32s(Vec<i32>),
}

pub(crate) fn blueprint(parts: &[&Part], keys: &[(String, Value)]) -> Result<Blueprint> {
    let mut header = Writer(MAGIC.to_vec());
    header.u32(VERSION).len(parts.len()).len(keys.len());
    for (key, value) in keys {
        header.string(key).value(value);
    }
    let (mut offsets, mut end) = (Vec::new(), 0_u64);
    for part @ Part { name, dtype, shape } in parts {
        let id = dtype.ggml_id().ok_or_else(|| error!(Unsupported, "GGUF has no type {dtype}"));
        header.string(name).u32(shape.len() as u32);
        shape.iter().rev().fold(&mut header, |header, &len| header.len(len));
        header.u32(id.in_tensor(name)?).bytes(&end.to_le_bytes());
        offsets.push(end);
        end = (end + part.bytes()).next_multiple_of(DEFAULT_ALIGNMENT);
    }
    let data_start = (header.0.len() as u64).next_multiple_of(DEFAULT_ALIGNMENT);
    offsets.iter_mut().for_each(|offset| *offset += data_start);
    Ok(Blueprint { header: header.0, offsets, len: data_start + end })
}

struct Writer(Vec<u8>);

impl Writer {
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

    fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::U32(number) => self.u32(U32).u32(*number),
            Value::F32(number) => self.u32(F32).u32(number.to_bits()),
            Value::Bool(flag) => self.u32(BOOL).bytes(&[u8::from(*flag)]),
            Value::String(text) => self.u32(STRING).string(text),
            Value::Strings(texts) => {
                self.u32(ARRAY).u32(STRING).len(texts.len());
                texts.iter().fold(self, |writer, text| writer.string(text))
            }
            Value::I32s(numbers) => {
                self.u32(ARRAY).u32(I32).len(numbers.len()).bytes(bytemuck::cast_slice(numbers))
            }
        }
    }
}
