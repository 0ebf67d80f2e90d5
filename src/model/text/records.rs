//! JSON Lines data sets: documents (`text`) and conversations (`messages`), which `Text` joins into
//! one string to evaluate or calibrate on.

use std::ops::Range;

use serde::Deserialize;
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::chat::{Purpose, Template};
use super::{question_as_prompt, with_line_feeds};
use crate::checkpoint::discover::json::bare_numbers;
use crate::error::{Error, Result, ensure, error};
use crate::model::reader::Reader;

/// The records of a file, kept as spans of its JSON, since few of them may be needed.
pub(super) struct Records {
    json: String,
    spans: Vec<Range<usize>>,
    has_conversations: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `text` or `messages`")]
struct Record<'a> {
    #[serde(default, deserialize_with = "empty_if_null")]
    text: Option<String>,
    #[serde(borrow)]
    messages: Option<&'a RawValue>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
}

impl Records {
    /// Whether a text starts with a record, or with a list that does.
    pub fn starts_with_record(text: &str) -> bool {
        let first = text.trim_start().strip_prefix('[').unwrap_or(text).trim_start();
        first.starts_with('{')
            && Record::deserialize(&mut Deserializer::from_str(first))
                .is_ok_and(|record| record.has_content())
    }

    pub fn parse(mut json: String) -> Result<Self> {
        // Tabular data sets may write an empty cell as a bare NaN, which is not JSON.
        for bare in bare_numbers(&json) {
            json.replace_range(bare.clone(), &format!("{:1$}", "\"\"", bare.len()));
        }
        let records = match json.trim_start().starts_with('[') {
            true => serde_json::from_str(&json),
            false => Deserializer::from_str(&json).into_iter().collect(),
        };
        let records: Vec<&RawValue> =
            records.map_err(|cause| error!(InvalidFile, "is not valid JSON Lines: {cause}"))?;
        let (mut spans, mut has_conversations) = (Vec::new(), false);
        for (index, record) in records.into_iter().map(RawValue::get).enumerate() {
            has_conversations |=
                Record::parse(record).map_err(in_record(index))?.messages.is_some();
            let start = record.as_ptr().addr() - json.as_ptr().addr();
            spans.push(start..start + record.len());
        }
        Ok(Self { json, spans, has_conversations })
    }

    /// Joins records from the start until the text has `bytes` bytes, or all are used.
    pub fn first(&self, bytes: usize, model: &Reader) -> Result<String> {
        self.join(0..self.spans.len(), bytes, model)
    }

    /// Joins at least `count` evenly spaced records that fill `bytes` bytes, or else all records.
    pub fn spread(&self, mut count: usize, bytes: usize, model: &Reader) -> Result<String> {
        let all = self.spans.len();
        loop {
            count = count.min(all);
            let chosen =
                (0..count).map(|index| (index as u64 * all as u64 / count as u64) as usize);
            let text = self.join(chosen, usize::MAX, model)?;
            if text.len() >= bytes || count == all {
                return Ok(text);
            }
            count *= 2;
        }
    }

    /// The first `count` records, each as a prompt for an answer.
    pub fn prompts(&self, count: usize, template: Option<&Template>) -> Result<Vec<String>> {
        let render = |(index, span): (usize, &Range<usize>)| {
            let record = Record::parse(&self.json[span.clone()])?;
            record.render(template, Purpose::Prompt).map(with_line_feeds).map_err(in_record(index))
        };
        self.spans.iter().take(count).enumerate().map(render).collect()
    }

    /// Renders and joins the `chosen` records, stopping once the text has `bytes` bytes.
    fn join(
        &self,
        chosen: impl Iterator<Item = usize>,
        bytes: usize,
        model: &Reader,
    ) -> Result<String> {
        let template = if self.has_conversations { Template::of(model)? } else { None };
        let mut joined = String::new();
        for index in chosen {
            let record = Record::parse(&self.json[self.spans[index].clone()])?;
            joined += &with_line_feeds(
                record.render(template.as_ref(), Purpose::Reading).map_err(in_record(index))?,
            );
            if joined.len() >= bytes {
                break;
            }
        }
        Ok(joined)
    }
}

fn in_record(index: usize) -> impl Fn(Error) -> Error {
    move |error| error.wrap_message(&format!("record {}: ", index + 1), "")
}

impl<'a> Record<'a> {
    fn parse(json: &'a str) -> Result<Self> {
        let record: Self = serde_json::from_str(json)
            .map_err(|cause| error!(InvalidFile, "{cause} of the record"))?;
        ensure!(
            record.has_content(),
            InvalidFile,
            "has no `text` or `messages`; to read the file as plain text, name it .txt"
        );
        Ok(record)
    }

    fn has_content(&self) -> bool {
        self.text.is_some() || self.messages.is_some()
    }

    fn render(&self, template: Option<&Template>, purpose: Purpose) -> Result<String> {
        if let Some((template, messages)) = template.zip(self.messages) {
            return template.render(
                messages,
                self.tools.filter(|tools| tools.get() != "\"\""),
                purpose,
            );
        }
        let text = self.text.as_deref().unwrap_or_default();
        ensure!(
            self.messages.is_none() || !text.is_empty(),
            Unsupported,
            "has `messages`, but the model has no chat template; use `text` instead"
        );
        match purpose {
            Purpose::Reading => Ok(format!("{text}\n\n")),
            Purpose::Prompt => question_as_prompt(text, template),
        }
    }
}

/// Reads null, which tabular data sets write for an empty cell, as an empty string.
fn empty_if_null<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Option<String>, D::Error> {
    Ok(Some(Option::deserialize(text)?.unwrap_or_default()))
}
