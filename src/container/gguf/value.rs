//! GGUF metadata values: their type ids, their encoding, and conversion to and from JSON.

use serde_json::Value as Json;

// The ids of the value types.
pub(super) const U16: u32 = 2;
pub(super) const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
pub(super) const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The size of a value, by the id of its type; 0 for strings and arrays.
pub(super) const VALUE_BYTES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];

/// A GGUF metadata value. It stays encoded, so that it is copied between files unchanged.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub(super) ty: u32,
    /// The encoded value, which is well-formed for `ty`.
    pub(super) bytes: Vec<u8>,
}

impl Value {
    pub fn u32(number: u32) -> Self {
        Self { ty: U32, bytes: number.to_le_bytes().into() }
    }

    pub fn i32(number: i32) -> Self {
        Self { ty: I32, bytes: number.to_le_bytes().into() }
    }

    pub fn bool(flag: bool) -> Self {
        Self { ty: BOOL, bytes: vec![flag.into()] }
    }

    pub fn string(text: &str) -> Self {
        Self { ty: STRING, bytes: [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat() }
    }

    /// Converts JSON to the type that llama.cpp expects: bool, string, u32, f32, or a list of one.
    pub fn of(json: &Json) -> Self {
        match json {
            Json::Array(items) => {
                let items: Vec<_> = items.iter().map(Self::of).collect();
                let bytes: Vec<_> = items.iter().flat_map(|item| item.bytes.clone()).collect();
                let ty = items.first().map(|item| item.ty).filter(|&ty| ty != U32);
                Self::array(ty.unwrap_or(I32), items.len(), &bytes)
            }
            Json::Bool(flag) => Self::bool(*flag),
            Json::String(text) => Self::string(text),
            _ => match json.as_u64() {
                Some(number) => Self::u32(number.try_into().unwrap_or(u32::MAX)),
                None => Self {
                    ty: F32,
                    bytes: (json.as_f64().unwrap_or(0.0) as f32).to_le_bytes().into(),
                },
            },
        }
    }

    pub fn strings<'a>(texts: impl ExactSizeIterator<Item = &'a str>) -> Self {
        let mut array = Self::array(STRING, texts.len(), &[]);
        texts.for_each(|text| array.bytes.extend(Self::string(text).bytes));
        array
    }

    pub fn bools(flags: &[bool]) -> Self {
        Self::array(BOOL, flags.len(), bytemuck::cast_slice(flags))
    }

    pub fn i32s(numbers: &[i32]) -> Self {
        Self::array(I32, numbers.len(), bytemuck::cast_slice(numbers))
    }

    pub fn f32s(numbers: &[f32]) -> Self {
        Self::array(F32, numbers.len(), bytemuck::cast_slice(numbers))
    }

    fn array(ty: u32, len: usize, items: &[u8]) -> Self {
        Self {
            ty: ARRAY,
            bytes: [&ty.to_le_bytes()[..], &(len as u64).to_le_bytes(), items].concat(),
        }
    }

    pub fn to_json(&self) -> Json {
        decode(self.ty, &mut &self.bytes[..])
    }
}

fn decode(ty: u32, bytes: &mut &[u8]) -> Json {
    match ty {
        0 => u8::from_le_bytes(take(bytes)).into(),
        1 => i8::from_le_bytes(take(bytes)).into(),
        U16 => u16::from_le_bytes(take(bytes)).into(),
        3 => i16::from_le_bytes(take(bytes)).into(),
        U32 => u32::from_le_bytes(take(bytes)).into(),
        I32 => i32::from_le_bytes(take(bytes)).into(),
        // By way of its shortest decimal, so that 1e-5 does not come back as 9.99999974e-6.
        F32 => f32::from_le_bytes(take(bytes)).to_string().parse::<f64>().ok().into(),
        BOOL => (take(bytes) != [0]).into(),
        STRING => {
            let len = u64::from_le_bytes(take(bytes)) as usize;
            String::from_utf8_lossy(bytes.split_off(..len).expect("it is well-formed")).into()
        }
        ARRAY => {
            let item = u32::from_le_bytes(take(bytes));
            (0..u64::from_le_bytes(take(bytes))).map(|_| decode(item, bytes)).collect()
        }
        10 => u64::from_le_bytes(take(bytes)).into(),
        11 => i64::from_le_bytes(take(bytes)).into(),
        _ => f64::from_le_bytes(take(bytes)).into(),
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let (first, rest) = bytes.split_first_chunk().expect("it is well-formed");
    *bytes = rest;
    *first
}
