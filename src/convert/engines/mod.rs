//! Engine compatibility: which inference engines (transformers, vLLM, SGLang, mlx-lm, llama.cpp and
//! others) run an output correctly, and how they load it. The rules are in `table`.

mod commands;
mod gpus;
mod servers;
mod table;

use std::sync::LazyLock;

use super::report::{EngineReport, Report};
use super::{Finding, Gpu};
use crate::checkpoint::Layout;
use crate::checkpoint::layout::{Content, Item, Model, Naming};
use crate::encoding::Encoding;
use crate::family::diffusion::{Denoiser, class_of};
use crate::family::{Config, ExpertBlock, ExpertForm, Role};

use crate::warning::warning;
pub(super) use commands::quoted;
pub use gpus::GpuSupport;
use gpus::Layer;
pub(super) use table::Mixing;
use table::{Engine, Loading};

/// A planned output, reduced to what decides whether an engine can load it.
pub(super) struct Written<'a> {
    path: String,
    layout: Layout,
    model: &'a Model,
    items: &'a [Item],
    blocks: Vec<ExpertBlock>,
    formats_agree_where_fused: bool,
}

impl<'a> Written<'a> {
    pub fn new(
        report: &Report,
        model: &'a Model,
        items: &'a [Item],
        formats_agree_where_fused: bool,
    ) -> Self {
        // A path must not pass for a flag.
        let Report { output: path, layout, .. } = report;
        let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
        let blocks = Item::expert_blocks(items, model.published_form());
        Self { path, layout: *layout, model, items, blocks, formats_agree_where_fused }
    }

    /// Fills in a report's engines and next command, and warns of the engines that are left out.
    pub fn advise(&self, report: &mut Report, damage: Option<&Finding>, gpu: Option<Gpu>) {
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
        for engine in candidates {
            match self.loading_in(engine) {
                Ok(loading) => {
                    report.loaded_by.push(engine.name.into());
                    report.engines.push(EngineReport {
                        name: engine.name.into(),
                        was_run: loading.was_run,
                        load_option: loading.argument(),
                        command: (engine.command)(self, &loading),
                        gpus: Gpu::ALL
                            .into_iter()
                            .filter_map(|gpu| Some((gpu, self.support(engine, gpu)?)))
                            .collect(),
                    });
                    report.warn(loading.caveats);
                }
                Err(reason) if (engine.is_expected)(self.model) => {
                    report.warn([warning!(EngineLeftOut, "{} is left out: {reason}", engine.name)]);
                }
                Err(_) => {}
            }
        }
        let server = report.engines.iter().find(|engine| !engine.gpus.is_empty());
        report.max_tensor_parallelism = server.and_then(|_| self.max_tensor_parallelism());
        let is_for_a_server = gpu.is_some() || !self.model.scales.cache.is_empty();
        let next = server.filter(|_| is_for_a_server).or(report.engines.first());
        report.next_command =
            next.map_or_else(|| commands::inspect(self), |engine| engine.command.clone());

        let is_served = |gpu: &Gpu| {
            report
                .engines
                .iter()
                .any(|engine| engine.gpus.get(gpu) == Some(&GpuSupport::AsDeclared))
        };
        if let Some(gpu) = gpu.filter(|gpu| !is_served(gpu)).map(Gpu::name) {
            report.warn([warning!(EngineLeftOut, "no server is known to run this model as declared on {gpu}, in this layout and these formats")]);
        }
    }

    /// How an engine runs the worst of the layers on a GPU; `None` if it is no GPU server.
    fn support(&self, engine: &Engine, gpu: Gpu) -> Option<GpuSupport> {
        let on_gpu = engine.on_gpu?;
        self.layers().map(|layer| on_gpu(layer, gpu)).max()
    }

    fn layers(&self) -> impl Iterator<Item = Layer> {
        self.items
            .iter()
            .filter_map(|item| Some(layer_of(self.layout, self.model, item.role, item.encoding()?)))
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

    fn require_no_cache_scales_unless(&self, takes_them: bool) -> Result<(), String> {
        let loads = takes_them || self.model.scales.cache.is_empty();
        table::require(loads, "it fails on KV cache scales in this family")
    }

    /// Rejects FP8 that has come from the source with tiles that are cut short.
    fn require_whole_tiles(&self) -> Result<(), String> {
        let is_cut = |item: &&Item| matches!(item.content, Content::Fp8(format) if format.cuts_tiles(&item.name, item.shape[0], item.shape[1]));
        self.items
            .iter()
            .find(is_cut)
            .map_or(Ok(()), |item| Err(format!("`{}` does not fill its FP8 tiles", item.name)))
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

/// The engines that a mixed-precision output for a target size must run in, and the GPU, if any.
pub(super) struct TargetEngines {
    engines: Vec<&'static Engine>,
    gpu: Option<Gpu>,
    /// Whether servers need a flag to keep inputs wide, even without a mix.
    needs_flag: bool,
}

impl TargetEngines {
    /// The engines of a report's layout that limit mixes and run its output, or all that limit
    /// mixes if the report names no engine. For a GPU, the servers that run it there as declared.
    pub fn of(report: &Report, model: &Model, gpu: Option<Gpu>) -> Self {
        let limits = |engine: &&Engine| {
            let named = report.engines.iter().find(|named| named.name == engine.name);
            match (named, gpu) {
                (Some(named), Some(gpu)) => named.gpus.get(&gpu) == Some(&GpuSupport::AsDeclared),
                _ => engine.limits_mixes && (named.is_some() || report.engines.is_empty()),
            }
        };
        let mut supports = report.engines.iter().flat_map(|engine| engine.gpus.values());
        let needs_flag = supports.any(|&support| support == GpuSupport::RoundedInputs);
        Self {
            engines: Engine::all_for(report.layout, model).filter(limits).collect(),
            gpu,
            needs_flag,
        }
    }

    /// Whether a layer runs as declared on the GPU, or without one, loses no more than that on any.
    pub fn runs(&self, model: &Model, role: Role, encoding: Encoding) -> bool {
        self.engines.iter().all(|engine| {
            let layer = layer_of(engine.layout, model, role, encoding);
            let suits = |on_gpu: fn(Layer, Gpu) -> GpuSupport| match self.gpu {
                Some(gpu) => on_gpu(layer, gpu) == GpuSupport::AsDeclared,
                None => {
                    self.needs_flag
                        || Gpu::ALL
                            .into_iter()
                            .all(|gpu| on_gpu(layer, gpu) != GpuSupport::RoundedInputs)
                }
            };
            engine.refusal(model, role, encoding).is_none() && engine.on_gpu.is_none_or(suits)
        })
    }

    pub fn mixing(&self, model: &Model) -> Mixing {
        self.engines.iter().map(|engine| (engine.mixing)(model)).max().unwrap_or(Mixing::Free)
    }
}

fn layer_of(layout: Layout, model: &Model, role: Role, encoding: Encoding) -> Layer {
    Layer {
        layout,
        is_expert: role.is_expert(),
        encoding,
        declares_inputs: model.rounds_inputs(encoding),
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
