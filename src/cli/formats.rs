//! The output of `microscale formats`. Each table is made from the same records as the JSON.

use std::str::FromStr;

use serde_json::{Map, Value, json};

use crate::element::{Identifier, NumberType, System};
use crate::table::table;
use crate::{Format, Layout};

#[derive(Clone, Copy, Debug)]
pub enum Named {
    Type(NumberType),
    Format(Format),
}

impl FromStr for Named {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let as_format = |first| {
            name.parse().map(Self::Format).map_err(|second| format!("{first}; or else {second}"))
        };
        name.parse().map(Self::Type).or_else(as_format)
    }
}

pub fn describe(named: Option<Named>) -> Value {
    match named {
        None => json!({
            "types": NumberType::ALL.iter().map(|&ty| limits(ty)).collect::<Value>(),
            "formats": Format::ALL.iter().map(|&format| format_record(format)).collect::<Value>(),
        }),
        Some(Named::Type(ty)) => with_details(limits(ty), ty),
        Some(Named::Format(format)) => with_details(format_record(format), format.element_type()),
    }
}

fn limits(ty: NumberType) -> Value {
    json!({
        "name": ty.to_string(),
        "bits": ty.bits(),
        "bias": ty.bias(),
        "max": ty.max(),
        "min_normal": ty.min_normal(),
        "max_subnormal": ty.max_subnormal(),
        "min_subnormal": ty.min_subnormal(),
        "epsilon": ty.epsilon(),
        "has_infinity": ty.has_infinity(),
        "has_nan": ty.has_nan(),
        "has_negative_zero": ty.has_negative_zero(),
    })
}

fn format_record(format: Format) -> Value {
    json!({
        "name": format,
        "element": format.element_type().to_string(),
        "scale": format.scale_type().to_string(),
        "block_len": format.block_len(),
        "bits_per_weight": format.bits_per_weight(),
        "layouts": Layout::ALL.iter().filter(|layout| layout.can_write(format)).collect::<Vec<_>>(),
    })
}

fn with_details(mut record: Value, ty: NumberType) -> Value {
    let identify = |system: &System| {
        let id = system.identify(ty)?;
        Some(json!({"system": system.to_string(), "name": id.name(), "number": id.number()}))
    };
    record["identifiers"] = System::ALL.iter().filter_map(identify).collect();
    if let Some(needs) = ty.spirv_requirements() {
        let capabilities = [needs.capability].into_iter().chain(needs.cooperative_matrix);
        let capability = |id: Identifier| json!({"capability": id.name(), "number": id.number(), "extension": needs.extension});
        record["spirv"] = capabilities.map(capability).collect();
    }
    // JSON has no NaN or infinity, so those are strings.
    let entry = |code| {
        let value = ty.decode(code)?;
        let shown = if value.is_finite() { json!(value) } else { json!(value.to_string()) };
        Some(json!({"code": code, "value": shown}))
    };
    if ty.bits() <= 8 {
        record["codes"] = (0..).map_while(entry).collect();
    }
    record
}

/// Plain fields as one table, and each list of records as another.
pub fn to_text(shown: &Value) -> String {
    let (lists, plain): (Vec<_>, Vec<_>) =
        fields(shown).partition(|(_, value)| value[0].is_object());
    let mut tables = Vec::new();
    if !plain.is_empty() {
        let rows = plain.into_iter().map(|(key, value)| vec![key.clone(), cell(key, value)]);
        tables.push(table(&["property", "value"], rows).to_string());
    }
    tables.extend(lists.into_iter().map(|(_, records)| table_of(records)));
    tables.join("\n\n")
}

fn table_of(records: &Value) -> String {
    let header: Vec<_> = fields(&records[0]).map(|(key, _)| key.as_str()).collect();
    let row = |record| fields(record).map(|(key, value)| cell(key, value)).collect();
    table(&header, records.as_array().into_iter().flatten().map(row)).to_string()
}

fn fields(record: &Value) -> impl Iterator<Item = (&String, &Value)> {
    record.as_object().into_iter().flat_map(Map::iter)
}

fn cell(key: &str, value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(holds) => if *holds { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            items.iter().map(|item| cell(key, item)).collect::<Vec<_>>().join(", ")
        }
        Value::Number(code) if key == "code" => {
            format!("{:#04x}", code.as_u64().unwrap_or_default())
        }
        number => number.to_string().trim_end_matches(".0").into(),
    }
}
