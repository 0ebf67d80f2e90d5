//! Parses a PEFT LoRA adapter's `adapter_config.json` (rank, alpha, rsLoRA, task) and tensor names.

use std::collections::{BTreeSet, HashMap};

use fancy_regex::Regex;
use serde_json::{Map, Value};

use crate::error::{Result, ensure, error};
use crate::family::modules::without_movable_prefix;
use crate::family::{Config, Family, is_off, rename_back};

/// The settings that merging follows, and those that only tell how the adapter was trained.
#[rustfmt::skip]
const UNDERSTOOD: [&str; 31] = [
    "peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "fan_in_fan_out", "modules_to_save", "ensure_weight_tying", "bias", "init_lora_weights",
    "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform",
    "layers_pattern", "modules_to_tie", "target_modules_to_tie", "lora_dropout", "eva_config",
    "megatron_core", "qalora_group_size", "merge_weights", "runtime_config", "unsloth_fixed",
];
/// The values of `init_lora_weights` that leave the base weights unchanged.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// The tasks whose head is new, with the suffix of their transformers classes.
const TASKS: [(&str, &str); 3] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
];
/// The weights that have a row for each label.
const CLASSIFIER_WEIGHTS: [&str; 3] =
    ["score.weight", "classifier.weight", "classifier.out_proj.weight"];

/// A validated `adapter_config.json`.
pub(crate) struct Lora {
    settings: Config,
    ranks: PerModule,
    alphas: PerModule,
}

/// A default rank or alpha, with overrides by module pattern. The first matching pattern wins.
struct PerModule {
    usual: f64,
    /// The overrides, in the order of the patterns.
    exceptions: Vec<f64>,
    /// The indices of the patterns that are names. There may be one for each of many experts.
    names: HashMap<String, usize>,
    expressions: Vec<(usize, Regex)>,
}

/// What a tensor of an adapter is.
#[derive(Debug, PartialEq)]
pub(crate) enum Piece {
    /// A LoRA matrix: A (down) or B (up).
    LowRank { site: Site, is_up: bool },
    /// A full replacement for the base tensor of this name.
    Whole(String),
    /// The base's own tensor, beside the copy that was trained.
    Original,
}

/// The module that a LoRA update applies to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Site {
    pub module: String,
    /// Tells the updates of one module's parameters apart.
    depth: usize,
    /// Whether the weight is an embedding table, with a row for each input.
    pub is_table: bool,
}

impl Lora {
    /// Refuses any adapter that is not a plain W + scale * BA, such as DoRA.
    pub fn new(settings: Config) -> Result<Self> {
        let kind = settings.get("peft_type");
        ensure!(kind == "LORA", Unsupported, "has `peft_type` {kind}, and only LORA is merged");
        ensure!(is_off(settings.get("use_dora")), Unsupported, "is DoRA (`use_dora`){BY_PEFT}");
        let start = settings.get("init_lora_weights");
        ensure!(
            start.as_str().is_none_or(|start| PLAIN_INITS.contains(&start)),
            Unsupported,
            "has `init_lora_weights` {start}, which changes the base too{BY_PEFT}"
        );
        let is_unknown = |(key, value): &(&str, Value)| !UNDERSTOOD.contains(key) && !is_off(value);
        if let Some((key, _)) = settings.entries().find(is_unknown) {
            return Err(error!(Unsupported, "uses `{key}`{BY_PEFT}"));
        }
        let ranks = PerModule::new(&settings, "r", "rank_pattern")?;
        let alphas = PerModule::new(&settings, "lora_alpha", "alpha_pattern")?;
        Ok(Self { settings, ranks, alphas })
    }

    /// The multiplier of a module's BA: alpha / rank, or alpha / sqrt(rank) for rsLoRA.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let stated = self.ranks.of(module);
        let rank = rank as f64;
        ensure!(
            stated == rank,
            InvalidFile,
            "has rank {rank}, but the adapter's config says {stated}"
        );
        let divisor = if self.is_on("use_rslora") { rank.sqrt() } else { rank };
        Ok((self.alphas.of(module) / divisor) as f32)
    }

    /// Whether the head was trained tied to the embedding, and so repeats its adapter tensors.
    pub fn keeps_tie(&self) -> bool {
        self.is_on("ensure_weight_tying")
    }

    /// Whether a tensor is in a module of which a copy was trained whole.
    pub fn has_copy_of(&self, name: &str) -> bool {
        let saved = self.settings.get("modules_to_save").as_array().into_iter().flatten();
        saved.filter_map(Value::as_str).any(|module| name.contains(&format!("{module}.")))
    }

    /// The last name parts of `target_parameters`: parameters updated directly, such as experts.
    pub fn parameters(&self) -> BTreeSet<&str> {
        let targets = self.settings.get("target_parameters").as_array().into_iter().flatten();
        targets.filter_map(|target| target.as_str()?.rsplit('.').next()).collect()
    }

    /// Whether the adapter adds a task head, such as a classifier, in place of the LM head.
    pub fn has_task_head(&self) -> bool {
        self.task_class().is_some()
    }

    /// Sets a config's `architectures` and labels for the task head. `rows_of` gives a weight's
    /// rows.
    pub fn name_task(&self, config: &mut Config, rows_of: impl Fn(&str) -> Option<usize>) {
        let class = config.get("architectures")[0].as_str().unwrap_or_default();
        let end = ["For", "LMHead", "Model"].iter().filter_map(|word| class.rfind(word)).min();
        if let Some((end, task)) = end.zip(self.task_class()) {
            config.set("architectures", [format!("{}{task}", &class[..end])].into());
        }
        let stated = config.get("id2label").as_object().map_or(2, Map::len);
        let is_new = |name: &&str| self.has_task_head() || self.has_copy_of(name);
        let count = CLASSIFIER_WEIGHTS.into_iter().filter(is_new).find_map(rows_of);
        if let Some(count) = count.filter(|&count| count != stated) {
            let label = |id| format!("LABEL_{id}");
            config.set("id2label", (0..count).map(|id| (id.to_string(), label(id))).collect());
            config.set("label2id", (0..count).map(|id| (label(id), id)).collect());
        }
    }

    fn task_class(&self) -> Option<&'static str> {
        let task = self.settings.get("task_type");
        TASKS.iter().find(|(name, _)| task == name).map(|(_, class)| *class)
    }

    fn is_on(&self, key: &str) -> bool {
        !is_off(self.settings.get(key))
    }
}

pub(crate) const BY_PEFT: &str = ", which is not merged; merge it with PEFT's `merge_and_unload`";

impl PerModule {
    fn new(settings: &Config, key: &str, patterns: &str) -> Result<Self> {
        let number = |value: &Value| {
            value
                .as_f64()
                .ok_or_else(|| error!(InvalidFile, "needs a number for `{key}`, but has {value}"))
        };
        let (mut exceptions, mut names, mut expressions) = (Vec::new(), HashMap::new(), Vec::new());
        for (index, (pattern, value)) in
            settings.get(patterns).as_object().into_iter().flatten().enumerate()
        {
            exceptions.push(number(value)?);
            let name = pattern.trim_end_matches('$').replace(r"\.", ".");
            if name.trim_start_matches('^').chars().all(|c| c.is_alphanumeric() || "_.".contains(c))
            {
                names.entry(name).or_insert(index);
            } else {
                let malformed = |cause| error!(InvalidFile, "`{pattern}` in `{patterns}`: {cause}");
                expressions.push((
                    index,
                    Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(malformed)?,
                ));
            }
        }
        Ok(Self { usual: number(settings.get(key))?, exceptions, names, expressions })
    }

    fn of(&self, module: &str) -> f64 {
        let anchored = format!("^{module}");
        let suffixes = module.match_indices('.').map(|(dot, _)| &module[dot + 1..]);
        let named = suffixes.chain([module, &anchored]).filter_map(|name| self.names.get(name));
        let matched =
            self.expressions.iter().find(|(_, regex)| regex.is_match(module).unwrap_or(false));
        let first = named.chain(matched.map(|(index, _)| index)).min();
        first.map_or(self.usual, |&index| self.exceptions[index])
    }
}

impl Piece {
    pub fn of(name: &str) -> Result<Self> {
        let name = name.strip_prefix("base_model.model.").unwrap_or(name);
        let parts: Vec<_> = name.split('.').collect();
        let unwrapped = |parts: &[&str]| {
            let is_wrapper = |part: &&str| ["base_layer", "modules_to_save"].contains(part);
            parts.iter().copied().filter(|part| !is_wrapper(part)).collect::<Vec<_>>().join(".")
        };
        let Some(start) = parts.iter().position(|part| part.starts_with("lora_")) else {
            let is_original = parts.contains(&"original_module");
            return Ok(if is_original { Self::Original } else { Self::Whole(unwrapped(&parts)) });
        };
        let (module, suffix) = parts.split_at(start);
        let is_table = match suffix {
            ["lora_A" | "lora_B", "weight"] => false,
            ["lora_embedding_A" | "lora_embedding_B"] => true,
            _ => {
                return Err(error!(
                    Unsupported,
                    "is not the A or B matrix of a plain LoRA{BY_PEFT}"
                ));
            }
        };
        let site = Site { module: unwrapped(module), depth: start, is_table };
        Ok(Self::LowRank { site, is_up: suffix[0].ends_with('B') })
    }
}

/// Whether a model predicts tokens with its embedding. Old configs leave that unsaid.
pub(crate) fn is_tied(config: &Config, has_head: bool) -> bool {
    let class = config.get("architectures")[0].as_str().unwrap_or_default();
    let predicts = ["LM", "Generation"].iter().any(|word| class.contains(word));
    Family::ties_head(config) || predicts && !has_head
}

/// A tensor's canonical name: the same in a checkpoint and in any class that loads it.
pub(crate) fn common_name(config: &Config, name: &str) -> String {
    let name = rename_back(name, Family::of_text(config).renames);
    let is_encoder =
        |top: &str| top == config.model_type() || top.ends_with("bert") || top == "roberta";
    let within = name.split_once('.').filter(|(top, _)| is_encoder(top));
    without_movable_prefix(within.map_or(&name, |(_, rest)| rest)).to_owned()
}
