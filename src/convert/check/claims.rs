//! What a quantization config says of each weight, to hold against how it is stored.
//!
//! Reading goes by the tensors wherever they leave no doubt. Engines go by the config, and load
//! garbage where the two disagree.

use std::collections::HashSet;

use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::MODELOPT_CONFIG_FILE;
use crate::checkpoint::layout::inputs::{Declaration, Scheme};
use crate::checkpoint::layout::modules::Modules;
use crate::checkpoint::layout::{Container, Evidence};
use crate::error::Result;
use crate::family::{Config, Family, Role, View, kind_of, layer_of};

/// The keys that list the modules which stay dense.
const EXCLUDING: [&str; 4] = ["ignore", "exclude", "exclude_modules", "ignored_layers"];
/// The same, where an entry stands for all that is within its module too.
const EXCLUDING_WITHIN: &str = "modules_to_not_convert";

pub(crate) struct Claims<'a> {
    checkpoint: &'a Checkpoint,
    config: Config,
    /// ModelOpt's own file, or nothing.
    beside: Config,
    excluded: Modules,
    /// The kinds of tensor of which some are quantized.
    quantized_kinds: HashSet<String>,
}

impl<'a> Claims<'a> {
    pub fn of(checkpoint: &'a Checkpoint, views: &[View]) -> Result<Self> {
        let config = checkpoint.config().cloned().unwrap_or_default();
        let beside = checkpoint.folder().map(|own| read_config(&own.join(MODELOPT_CONFIG_FILE)));
        let beside = beside.transpose()?.flatten().unwrap_or_default();
        let both = [config.quantization(), beside.quantization()];
        let listed = |key: &'static str| {
            both.into_iter()
                .filter_map(move |own| own[key].as_array())
                .flatten()
                .filter_map(Value::as_str)
        };
        let within = listed(EXCLUDING_WITHIN).flat_map(|own| [own.to_owned(), format!("{own}.*")]);
        let excluded = EXCLUDING.into_iter().flat_map(listed).map(str::to_owned).chain(within);
        let quantized = views.iter().filter(|view| checkpoint.behind(view).is_quantized());
        Ok(Self {
            checkpoint,
            excluded: Modules::new(excluded),
            quantized_kinds: quantized.map(|view| kind_of(&view.name)).collect(),
            config,
            beside,
        })
    }

    /// How a stored tensor goes against the config, if it does.
    pub fn contradiction(&self, view: &View) -> Option<String> {
        let info = self.checkpoint.behind(view);
        let module = view.module().unwrap_or(&view.name);
        if !info.is_quantized() {
            let is_claimed =
                self.expects_quantized(view, module) && !self.excluded.contains(module);
            let stored = info.encoding();
            return is_claimed
                .then(|| format!("is stored as {stored}, but the config has it quantized"));
        }
        if self.excluded.contains(module) || self.lacks_settings() {
            return Some(format!("is stored as {}, but the config has it dense", info.encoding()));
        }
        let format = info.format()?;
        let declared = self.declarations_for(module);
        let mut schemes = declared.iter().flat_map(|own| &own.weights);
        let is_declared = declared.is_empty() || schemes.any(|own| own.describes(format));
        let is_described = self.checkpoint.layout().agrees_with(&self.evidence(), info);
        (!is_declared || !is_described)
            .then(|| format!("is stored as {format}, but the config gives it another scheme"))
    }

    fn settings(&self) -> &Value {
        self.config.quantization()
    }

    fn evidence(&self) -> Evidence<'_> {
        let config = &self.config;
        let metadata = self.checkpoint.metadata();
        Evidence { config, modelopt: Some(&self.beside), metadata, is_gguf: false }
    }

    /// Whether there is a config that says nothing of quantizing, in a layout that needs it to.
    fn lacks_settings(&self) -> bool {
        let layout = self.checkpoint.layout().writable();
        let needs_them = layout
            .is_ok_and(|own| own.holds_dense_models() || own.container() == Container::Folder);
        needs_them && self.checkpoint.config().is_some() && !self.evidence().is_declared()
    }

    /// Those that say how a module's weight is stored.
    fn declarations_for(&self, module: &str) -> Vec<&Declaration> {
        let all = self.checkpoint.activations().declarations.0.iter();
        let all = all.filter(|own| own.weights.is_some());
        let named: Vec<_> = all.clone().filter(|own| own.names(module)).collect();
        if named.is_empty() { all.filter(|own| own.is_general()).collect() } else { named }
    }

    /// Whether engines would look for the codes of a dense tensor, unless it is excluded.
    fn expects_quantized(&self, view: &View, module: &str) -> bool {
        if self.settings().is_null() || self.is_simulated() || !self.is_surely_linear(view) {
            return false;
        }
        let declared = self.declarations_for(module);
        if !declared.is_empty() {
            return declared.iter().all(|own| own.weights != Some(Scheme::Dense));
        }
        // The other layouts do not list what is dense, but something must be quantized.
        let is_for_cache = self.checkpoint.activations().cache.is_some();
        self.quantized_kinds.is_empty() && view.role != Role::Head && !is_for_cache
    }

    /// Tools also save dense weights beside the config that they are yet to be packed by.
    fn is_simulated(&self) -> bool {
        self.settings()["quantization_status"].as_str().is_some_and(|own| own != "compressed")
            || self.settings()["export"]["weight_format"] == "fake_quantized"
    }

    fn is_surely_linear(&self, view: &View) -> bool {
        let layers = self.config.size("num_hidden_layers", None).unwrap_or(usize::MAX);
        let is_run = view.module().is_some() && layer_of(&view.name).is_none_or(|own| own < layers);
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
