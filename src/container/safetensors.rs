//! Reading, validating and writing the JSON header of a safetensors file.
//!
//! The `safetensors` crate wants a whole file in memory, lets duplicate names pass, and writes
//! metadata in hash order, so only its list of types is used.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    Contents, Dtype, FilePlan, InputFile, MAX_HEADER, MAX_RANK, MAX_TENSORS, Metadata, Scalar,
    StoredTensor, TensorEntry,
};
use crate::error::{Locate, Result, ensure, error};
use crate::tensor::Shape;

const METADATA_KEY: &str = "__metadata__";
/// The header's length comes first, in this many bytes.
const PREFIX: u64 = 8;

pub(crate) fn read(file: &Arc<InputFile>) -> Result<Contents> {
    read_header(file).in_file(&file.path)
}

fn read_header(file: &Arc<InputFile>) -> Result<Contents> {
    file.check_is_not_wrong_file_type()?;
    let actual = file.len;
    ensure!(actual >= PREFIX, InvalidFile, "is truncated: {actual} bytes cannot hold a header");
    let mut prefix = [0; PREFIX as usize];
    file.read_at(0, &mut prefix)?;
    let header_len = u64::from_le_bytes(prefix);
    ensure!(
        header_len <= MAX_HEADER,
        InvalidFile,
        "is not a safetensors file: its header would take {header_len} bytes; the limit is {MAX_HEADER}"
    );
    let data_start = PREFIX + header_len;
    ensure!(
        data_start <= actual,
        InvalidFile,
        "is truncated: its header alone takes {data_start} bytes, but it has {actual}; download it again"
    );
    let Header { mut entries, metadata } =
        serde_json::from_slice(&file.plane(PREFIX, header_len as usize)?)
            .map_err(|cause| error!(InvalidFile, "has a malformed header: {cause}"))?;

    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let mut tensors = Vec::with_capacity(entries.len());
    let mut end = 0_u64;
    for (name, Entry { dtype, shape, data_offsets }) in entries {
        let part = TensorEntry::new(name, dtype, shape);
        check_extent(&part, end, data_offsets).in_tensor(&part.name)?;
        tensors.push(StoredTensor {
            part,
            file: file.clone(),
            offset: data_start.saturating_add(end),
        });
        end = data_offsets.1;
    }
    let expected = data_start.saturating_add(end);
    let fault = if actual < expected { "is truncated" } else { "is too long" };
    ensure!(
        actual == expected,
        InvalidFile,
        "{fault}: expected {expected} bytes, found {actual}; download it again"
    );
    Ok(Contents { tensors, metadata })
}

fn check_extent(part: &TensorEntry, previous_end: u64, (start, end): (u64, u64)) -> Result<()> {
    part.check()?;
    ensure!(
        start == previous_end,
        InvalidFile,
        "starts at byte {start}, but the tensor before it ends at {previous_end}"
    );
    let TensorEntry { dtype, shape, .. } = part;
    let bytes = part.bytes();
    ensure!(
        end.checked_sub(start) == Some(bytes),
        InvalidFile,
        "{dtype} {shape:?} takes {bytes} bytes, but its offsets are {start}..{end}"
    );
    Ok(())
}

/// Lays a file out as the reference writer does: widest type first, so that all data is aligned.
pub(crate) fn blueprint(parts: &[&TensorEntry], metadata: &Metadata) -> Result<FilePlan> {
    #[derive(Serialize)]
    struct Written<'a> {
        dtype: Scalar,
        shape: &'a [usize],
        data_offsets: (u64, u64),
    }

    let mut order: Vec<_> = (0..parts.len()).collect();
    order.sort_by_key(|&index| (Reverse(parts[index].dtype.bytes(8)), &parts[index].name));
    let mut offsets = vec![0; parts.len()];
    let mut end = 0;
    let mut header = vec![0; PREFIX as usize];
    push_field(&mut header, b'{', METADATA_KEY, metadata);
    for index in order {
        let part @ TensorEntry { name, dtype, shape } = parts[index];
        part.check().in_tensor(name)?;
        let Dtype::Scalar(dtype) = *dtype else {
            return Err(error!(Unsupported, "safetensors has no type {dtype}")).in_tensor(name);
        };
        ensure!(**name != *METADATA_KEY, InvalidArgument, "safetensors reserves the name `{name}`");
        (offsets[index], end) = (end, end + part.bytes());
        let written = Written { dtype, shape, data_offsets: (offsets[index], end) };
        push_field(&mut header, b',', name, &written);
    }
    header.push(b'}');
    header.resize(header.len().next_multiple_of(8), b' ');
    let header_len = header.len() as u64 - PREFIX;
    ensure!(
        header_len <= MAX_HEADER,
        Unsupported,
        "the header would take {header_len} bytes, and the limit is {MAX_HEADER}; write a folder, in smaller shards"
    );
    offsets.iter_mut().for_each(|offset| *offset += PREFIX + header_len);
    header[..PREFIX as usize].copy_from_slice(&header_len.to_le_bytes());
    Ok(FilePlan { header, offsets, len: PREFIX + header_len + end })
}

fn push_field(header: &mut Vec<u8>, separator: u8, key: &str, value: &impl Serialize) {
    const PLAIN: &str = "strings and integers always serialize";
    header.push(separator);
    serde_json::to_writer(&mut *header, key).expect(PLAIN);
    header.push(b':');
    serde_json::to_writer(header, value).expect(PLAIN);
}

/// A parsed header. Entries stay in file order, so that duplicate names can be detected.
struct Header {
    entries: Vec<(Arc<str>, Entry)>,
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Entry {
    dtype: Scalar,
    #[serde(deserialize_with = "bounded_shape")]
    shape: Shape,
    data_offsets: (u64, u64),
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self { entries: Vec::new(), metadata: Metadata::new() })
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else if self.entries.len() == MAX_TENSORS {
                return Err(de::Error::custom(format_args!("more than {MAX_TENSORS} tensors")));
            } else {
                let locate_error =
                    |cause| de::Error::custom(format_args!("tensor `{name}`: {cause}"));
                let entry = map.next_value().map_err(locate_error)?;
                self.entries.push((name.into(), entry));
            }
        }
        Ok(self)
    }
}

/// Parses a shape, and stops at [`MAX_RANK`] before millions of axes are in memory.
fn bounded_shape<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Shape, D::Error> {
    struct Axes(Shape);

    impl<'de> Visitor<'de> for Axes {
        type Value = Shape;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "a shape of at most {MAX_RANK} axes")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut axes: A) -> Result<Shape, A::Error> {
            while let Some(len) = axes.next_element()? {
                if self.0.len() == MAX_RANK {
                    return Err(de::Error::invalid_length(MAX_RANK + 1, &self));
                }
                self.0.push(len);
            }
            Ok(self.0)
        }
    }

    deserializer.deserialize_seq(Axes(Shape::new()))
}
