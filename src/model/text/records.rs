//! JSON Lines of documents and conversations, made into one text.

use serde::Deserialize;
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::chat::Template;
use super::with_line_feeds;
use crate::error::{Result, ensure, error};
use crate::model::weights::Weights;

pub(super) struct Records(Vec<Record>);

/// Conversations stay unparsed, since few of them may be needed.
#[derive(Deserialize)]
#[serde(expecting = "an object with `text` or `messages`")]
struct Record {
    text: Option<String>,
    messages: Option<Box<RawValue>>,
    tools: Option<Box<RawValue>>,
}

impl Records {
    /// Whether a text starts with a record, or with a list that does.
    pub fn start(text: &str) -> bool {
        let first = text.trim_start().strip_prefix('[').unwrap_or(text).trim_start();
        first.starts_with('{')
            && Record::deserialize(&mut Deserializer::from_str(first))
                .is_ok_and(|own| own.is_whole())
    }

    pub fn parse(text: &str) -> Result<Self> {
        let records = match text.trim_start().starts_with('[') {
            true => serde_json::from_str(text),
            false => Deserializer::from_str(text).into_iter().collect(),
        };
        let records: Vec<Record> = records
            .map_err(|cause| error!(InvalidFile, "is not the expected JSON Lines: {cause}"))?;
        for (record, number) in records.iter().zip(1_usize..) {
            ensure!(record.is_whole(), InvalidFile, "record {number} has no `text` or `messages`");
        }
        Ok(Self(records))
    }

    /// As many of the first as it takes to fill so many bytes, or else all.
    pub fn first(&self, bytes: usize, model: &Weights<'_>) -> Result<String> {
        self.join(0..self.0.len(), bytes, model)
    }

    /// At least `count` evenly spaced ones that fill so many bytes, or else all.
    pub fn spread(&self, mut count: usize, bytes: usize, model: &Weights<'_>) -> Result<String> {
        let all = self.0.len();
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

    /// It stops once it has so many bytes.
    fn join(
        &self,
        chosen: impl Iterator<Item = usize>,
        bytes: usize,
        model: &Weights<'_>,
    ) -> Result<String> {
        let (mut joined, mut template) = (String::new(), None);
        for index in chosen {
            match &self.0[index] {
                Record { messages: Some(messages), tools, .. } => {
                    let template = match &template {
                        Some(template) => template,
                        None => template.insert(Template::of(model)?),
                    };
                    let text = template.render(messages, tools.as_deref());
                    let within = format!("record {}: ", index + 1);
                    joined += &with_line_feeds(&text.map_err(|error| error.between(&within, ""))?);
                }
                Record { text, .. } => {
                    joined += &with_line_feeds(text.as_deref().unwrap_or_default());
                    joined += "\n\n";
                }
            }
            if joined.len() >= bytes {
                break;
            }
        }
        Ok(joined)
    }
}

impl Record {
    fn is_whole(&self) -> bool {
        self.text.is_some() || self.messages.is_some()
    }
}
