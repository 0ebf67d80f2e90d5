//! Plans the `mmproj` file, in which llama.cpp takes a model's vision tower, beside a GGUF.

use super::draft::Draft;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::layout::Derived;
use crate::checkpoint::write::manifest::Mmproj;
use crate::container::gguf::Value;
use crate::error::{Result, error};
use crate::family::ggml::Eyes;
use crate::family::{Config, View};

const ROW_BREAK: &str = "[IMG_BREAK]";

impl Draft<'_> {
    /// The file, and the views of its tensors. `offered` are the source's, and `arranged` the GGUF's.
    pub(super) fn plan_mmproj(
        &mut self,
        offered: &[View],
        arranged: &[View],
    ) -> Result<(Mmproj, Vec<View>)> {
        let Eyes { keys, views, breaks_rows, warning } =
            Eyes::new(self.model.config()?, &self.image_processor()?, offered)?;
        let general = [("general.architecture", "clip"), ("general.type", "mmproj")];
        let general = general.map(|(key, text)| (key.into(), Value::string(text)));
        let keys = keys.entries().map(|(key, value)| (format!("clip.{key}"), Value::of(&value)));
        let mmproj = Mmproj {
            keys: general.into_iter().chain(keys).collect(),
            items: views.len(),
            derived: breaks_rows.then(|| self.row_break(arranged)).transpose()?,
        };
        self.warnings.extend(warning);
        Ok((mmproj, views))
    }

    /// transformers 5 saves these settings within the whole processor's.
    fn image_processor(&self) -> Result<Config> {
        let read =
            |name| self.source.folder().map_or(Ok(None), |folder| read_config(&folder.join(name)));
        let whole = read("processor_config.json")?.unwrap_or_default();
        Ok(match whole.get("image_processor").as_object() {
            Some(nested) => nested.clone().into(),
            None => read("preprocessor_config.json")?.unwrap_or_default(),
        })
    }

    fn row_break(&self, arranged: &[View]) -> Result<Derived> {
        let keys = &self.model.extra_gguf_keys;
        let tokens = keys.iter().find(|(key, _)| key == "tokenizer.ggml.tokens");
        let id = tokens.and_then(|(_, tokens)| {
            tokens.to_json().as_array()?.iter().position(|text| text == ROW_BREAK)
        });
        let embedding = arranged.iter().find(|view| *view.name == *"token_embd.weight");
        let missing = || error!(InvalidFile, "the tokenizer has no `{ROW_BREAK}`");
        let (id, embedding) = id.zip(embedding).ok_or_else(missing)?;
        let row =
            self.source.array_slice::<f32>(self.source.tensor_of(embedding).name(), id..id + 1)?;
        Ok(Derived::floats("v.token_embd.img_break", &Vec::from_iter(row)))
    }
}
