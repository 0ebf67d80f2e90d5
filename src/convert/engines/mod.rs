//! Engine compatibility: which inference engines (transformers, vLLM, SGLang, mlx-lm, llama.cpp and
//! others) run an output correctly, and how they load it. The rules are in `table`.

mod commands;
mod table;

use std::sync::LazyLock;

use super::Finding;
use super::report::{EngineReport, Report};
use crate::checkpoint::Layout;
use crate::checkpoint::layout::{Item, Model, Naming};
use crate::encoding::Encoding;
use crate::family::diffusion::{Denoiser, class_of};
use crate::family::{Config, ExpertBlock, ExpertForm, Role};

use crate::warning::warning;
pub(super) use table::Mixing;
use table::{Engine, Loading};

/// A planned output, reduced to what decides whether an engine can load it.
pub(super) struct Written<'a> {
    path: String,
    model: &'a Model,
    items: &'a [Item],
    blocks: Vec<ExpertBlock>,
    formats_agree_where_fused: bool,
}

impl<'a> Written<'a> {
    pub fn new(
        path: &str,
        model: &'a Model,
        items: &'a [Item],
        formats_agree_where_fused: bool,
    ) -> Self {
        // A path must not pass for a flag.
        let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
        let blocks = Item::expert_blocks(items, model.published_form());
        Self { path, model, items, blocks, formats_agree_where_fused }
    }

    /// Fills in a report's engines and next command, and warns of the engines that are left out.
    pub fn advise(&self, report: &mut Report, damage: Option<&Finding>) {
        let mut candidates = Engine::all_for(report.layout, self.model).peekable();
        if candidates.peek().is_none() {
            return self.advise_without_engine(report);
        }
        if let Some(damage) = damage {
            report.warn([warning!(
                EngineLeftOut,
                "no engine is named, because the source is damaged: {damage}"
            )]);
            report.next_command = commands::inspect(self);
            return;
        }
        let mut command = None;
        for engine in candidates {
            match self.loading_in(engine) {
                Ok(loading) => {
                    command.get_or_insert_with(|| (engine.command)(self, &loading));
                    report.loaded_by.push(engine.name.into());
                    report.engines.push(EngineReport {
                        name: engine.name.into(),
                        was_run: loading.was_run,
                        load_option: loading.option.map(|option| option.argument()),
                    });
                    report.warn(loading.caveats);
                }
                Err(reason) if (engine.is_expected)(self.model) => {
                    report.warn([warning!(EngineLeftOut, "{} is left out: {reason}", engine.name)]);
                }
                Err(_) => {}
            }
        }
        report.next_command = command.unwrap_or_else(|| commands::inspect(self));
    }

    /// Fills in a report for a layout that belongs to no engine, and so keeps the source's names.
    fn advise_without_engine(&self, report: &mut Report) {
        let naming = self.model.naming;
        if naming != Naming::Transformers {
            report.warn([warning!(ForeignNames,
                "the output keeps {}'s tensor names and forms; `dequantize --to-transformers` restores transformers' names",
                naming.owner()
            )]);
        }
        let is_dense = self.formats().is_empty();
        if !is_dense
            && !self.model.is_of_diffusers()
            && self.denoiser().is_some_and(|denoiser| denoiser.suits_comfyui)
        {
            let layout = Layout::COMFYUI;
            report.warn([warning!(EngineLeftOut, "ComfyUI is left out: it needs layout {layout}")]);
        }
        let is_ordinary = is_dense && naming == Naming::Transformers;
        let program =
            if is_ordinary { "any program that loads the unquantized model" } else { "microscale" };
        report.loaded_by.push(program.into());
        report.next_command =
            self.line_for_dense().filter(|_| is_dense).unwrap_or_else(|| commands::inspect(self));
    }

    /// The command that loads a dense output in its source's library, if it is a model folder.
    fn line_for_dense(&self) -> Option<String> {
        let has_config = self.model.config.is_some() || !self.model.components.is_empty();
        if !has_config || self.path.ends_with(".safetensors") {
            return None;
        }
        if self.model.is_of_diffusers() {
            return Some(commands::diffusers(self));
        }
        if self.model.sentence_class.is_some() {
            return Some(commands::sentence_transformers(self, &Loading::default()));
        }
        let has_its_names = self.model.naming == Naming::Transformers;
        has_its_names.then(|| commands::transformers(self, &Loading::default()))
    }

    fn loading_in(&self, engine: &Engine) -> Result<Loading, String> {
        let loading = (engine.judge)(self)?;
        let refusal = |item: &Item| engine.refusal(self.model, item.role, item.encoding()?);
        if let Some(refusal) = self.items.iter().find_map(refusal) {
            return Err(refusal);
        }
        match (engine.mixing)(self.model) {
            Mixing::OneForExperts if self.expert_formats().len() > 1 => {
                Err("it decodes all experts in one format".into())
            }
            Mixing::OneForAll if self.formats().len() > 1 => {
                Err("it cannot load this family in mixed formats".into())
            }
            _ => Ok(loading),
        }
    }

    fn config(&self) -> &Config {
        static EMPTY: LazyLock<Config> = LazyLock::new(Config::default);
        self.model.config.as_ref().unwrap_or(&EMPTY)
    }

    fn denoiser(&self) -> Option<Denoiser> {
        Denoiser::among(self.items.iter().map(|item| &*item.name), self.model.config.as_ref())
    }

    fn denoiser_classes(&self) -> impl Iterator<Item = &str> {
        let components = self.model.components.iter().map(|component| &component.model);
        components.chain([self.model]).filter_map(|model| class_of(model.config.as_ref()?))
    }

    fn formats(&self) -> Vec<Encoding> {
        distinct_formats(self.items.iter())
    }

    fn expert_formats(&self) -> Vec<Encoding> {
        distinct_formats(self.items.iter().filter(|item| item.role.is_expert()))
    }

    /// The form of each block of experts that stays dense.
    fn dense_forms(&self) -> impl Iterator<Item = ExpertForm> {
        let is_dense =
            |block: &&ExpertBlock| block.tensors().all(|tensor| !self.items[tensor].is_quantized());
        self.blocks.iter().filter(is_dense).map(|block| block.form)
    }

    fn has_dense_experts(&self) -> bool {
        self.items.iter().any(|item| item.role.is_expert() && !item.is_quantized())
    }

    /// Rejects quantized MoE routers and vision or audio towers: engines build those in too many
    /// ways to say which they would load.
    fn require_usual_roles(&self) -> Result<(), String> {
        let is_usual = |role: Role| role.is_layer() || role == Role::Embedding;
        match self.items.iter().find(|item| item.is_quantized() && !is_usual(item.role)) {
            Some(item) => Err(format!("it is not known to take `{}` quantized", item.name)),
            None => Ok(()),
        }
    }
}

/// The engines that a mixed-precision output for a target size must run in.
pub(super) struct TargetEngines(Vec<&'static Engine>);

impl TargetEngines {
    /// The engines of a report's layout that limit mixes and run its output, or all that limit
    /// mixes if the report names no engine.
    pub fn of(report: &Report, model: &Model) -> Self {
        let limiting = Engine::all_for(report.layout, model).filter(|engine| engine.limits_mixes);
        let runs_it = |engine: &&Engine| {
            report.engines.is_empty()
                || report.engines.iter().any(|named| named.name == engine.name)
        };
        Self(limiting.filter(runs_it).collect())
    }

    pub fn runs(&self, model: &Model, role: Role, encoding: Encoding) -> bool {
        self.0.iter().all(|engine| engine.refusal(model, role, encoding).is_none())
    }

    pub fn mixing(&self, model: &Model) -> Mixing {
        self.0.iter().map(|engine| (engine.mixing)(model)).max().unwrap_or(Mixing::Free)
    }
}

fn distinct_formats<'a>(items: impl Iterator<Item = &'a Item>) -> Vec<Encoding> {
    let mut formats = Vec::new();
    for format in items.filter_map(Item::encoding) {
        if !formats.contains(&format) {
            formats.push(format);
        }
    }
    formats
}
