//! Checks a `quantization_config` against how each weight is actually stored.
//!
//! This crate reads by the tensors wherever they leave no doubt. Engines go by the config, and load
//! garbage where the two disagree.

use std::collections::HashSet;

use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::MODELOPT_CONFIG_FILE;
use crate::checkpoint::layout::inputs::{Declaration, Scheme};
use crate::checkpoint::layout::modules::Modules;
use crate::checkpoint::layout::{Container, LayoutHints};
use crate::error::Result;
use crate::family::{Config, Family, Role, View, kind_of, layer_of};

/// The keys that list the modules which stay dense.
const EXCLUDING: [&str; 4] = ["ignore", "exclude", "exclude_modules", "ignored_layers"];
/// The key whose entries stay dense together with all their submodules.
const EXCLUDING_WITHIN: &str = "modules_to_not_convert";

/// What a checkpoint's quantization config says of its weights.
pub(crate) struct Claims<'a> {
    checkpoint: &'a Checkpoint,
    config: Config,
    /// ModelOpt's `hf_quant_config.json`, or an empty config.
    modelopt: Config,
    excluded: Modules,
    /// The kinds of tensor of which some are quantized.
    quantized_kinds: HashSet<String>,
}

impl<'a> Claims<'a> {
    pub fn of(checkpoint: &'a Checkpoint, views: &[View]) -> Result<Self> {
        let config = checkpoint.config().cloned().unwrap_or_default();
        let modelopt = checkpoint.folder().map(|dir| read_config(&dir.join(MODELOPT_CONFIG_FILE)));
        let modelopt = modelopt.transpose()?.flatten().unwrap_or_default();
        let both = [config.quantization(), modelopt.quantization()];
        let listed = |key: &'static str| {
            both.into_iter()
                .filter_map(move |settings| settings[key].as_array())
                .flatten()
                .filter_map(Value::as_str)
        };
        let within =
            listed(EXCLUDING_WITHIN).flat_map(|name| [name.to_owned(), format!("{name}.*")]);
        let excluded = EXCLUDING.into_iter().flat_map(listed).map(str::to_owned).chain(within);
        let quantized = views.iter().filter(|view| checkpoint.tensor_of(view).is_quantized());
        Ok(Self {
            checkpoint,
            excluded: Modules::new(excluded),
            quantized_kinds: quantized.map(|view| kind_of(&view.name)).collect(),
            config,
            modelopt,
        })
    }

    /// Describes how a stored tensor contradicts the config, if it does.
    pub fn contradiction(&self, view: &View) -> Option<String> {
        let info = self.checkpoint.tensor_of(view);
        let module = view.module().unwrap_or(&view.name);
        if !info.is_quantized() {
            let is_claimed =
                self.expects_quantized(view, module) && !self.excluded.contains(module);
            let stored = info.encoding();
            return is_claimed
                .then(|| format!("is stored as {stored}, but the config says it is quantized"));
        }
        if self.excluded.contains(module) || self.lacks_settings() {
            return Some(format!(
                "is stored as {}, but the config says it is dense",
                info.encoding()
            ));
        }
        let format = info.format()?;
        let declared = self.declarations_for(module);
        let mut schemes = declared.iter().flat_map(|entry| &entry.weights);
        let is_declared = declared.is_empty() || schemes.any(|scheme| scheme.describes(format));
        let is_described = self.checkpoint.layout().agrees_with(&self.hints(), info);
        (!is_declared || !is_described)
            .then(|| format!("is stored as {format}, but the config gives it another scheme"))
    }

    fn settings(&self) -> &Value {
        self.config.quantization()
    }

    fn hints(&self) -> LayoutHints<'_> {
        let config = &self.config;
        let metadata = self.checkpoint.metadata();
        LayoutHints { config, modelopt: Some(&self.modelopt), metadata, is_gguf: false }
    }

    /// Whether the config has no quantization settings, in a layout that needs them.
    fn lacks_settings(&self) -> bool {
        let layout = self.checkpoint.layout().writable();
        let needs_them = layout.is_ok_and(|layout| {
            layout.holds_dense_models() || layout.container() == Container::Folder
        });
        needs_them && self.checkpoint.config().is_some() && !self.hints().is_declared()
    }

    /// The config's declarations of how a module's weight is stored.
    fn declarations_for(&self, module: &str) -> Vec<&Declaration> {
        let all = self.checkpoint.activations().declarations.0.iter();
        let all = all.filter(|entry| entry.weights.is_some());
        let named: Vec<_> = all.clone().filter(|entry| entry.names(module)).collect();
        if named.is_empty() { all.filter(|entry| entry.is_general()).collect() } else { named }
    }

    /// Whether engines would look for the codes of a dense tensor, unless it is excluded.
    fn expects_quantized(&self, view: &View, module: &str) -> bool {
        if self.settings().is_null() || self.is_simulated() || !self.is_surely_linear(view) {
            return false;
        }
        let declared = self.declarations_for(module);
        if !declared.is_empty() {
            return declared.iter().all(|entry| entry.weights != Some(Scheme::Dense));
        }
        // The other layouts do not list what is dense, but something must be quantized.
        let is_for_kv_cache = self.checkpoint.activations().cache.is_some();
        self.quantized_kinds.is_empty() && view.role != Role::Head && !is_for_kv_cache
    }

    /// Whether the weights are fake-quantized: tools also save dense weights beside the config that
    /// they are yet to be quantized by.
    fn is_simulated(&self) -> bool {
        self.settings()["quantization_status"].as_str().is_some_and(|status| status != "compressed")
            || self.settings()["export"]["weight_format"] == "fake_quantized"
    }

    fn is_surely_linear(&self, view: &View) -> bool {
        let layers = self.config.size("num_hidden_layers", None).unwrap_or(usize::MAX);
        let is_run =
            view.module().is_some() && layer_of(&view.name).is_none_or(|layer| layer < layers);
        let is_known =
            Family::of_text(&self.config).decoder.is_some() && !self.config.is_multimodal();
        match view.role {
            Role::Head => is_known && self.settings()["ignore"].is_array(),
            Role::Linear | Role::Expert { .. } if is_run && view.shape.len() == 2 => {
                is_known || self.quantized_kinds.contains(&kind_of(&view.name))
            }
            _ => false,
        }
    }
}
