//! The rules that give each tensor its name and its arrangement in GGUF, and take them back.

use std::collections::{BTreeMap, BTreeSet};

use super::operations::Operation;
use crate::error::{Error, Locate, Result, error};
use crate::family::{CONFIG_FILE, Config, View};

/// The rules of a model, or of its vision tower.
pub(super) struct Names {
    /// For the tensors outside the layers.
    pub outer: &'static [Part],
    /// A layer has each of these parts whole or not at all, and always the first.
    pub layer: &'static [Part],
    /// Prefixes of the modules that may have a bias, in GGUF.
    pub biases: &'static [&'static str],
    /// Norms store weight - 1, as in Gemma.
    pub offsets_norms: bool,
}

/// Rules for tensors that come together, and the start of their names in transformers.
pub(super) type Part = (&'static str, &'static [Rule]);

/// A module, whose `.weight` and `.bias` keep these endings, or else a parameter.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub name: &'static str,
    /// The names of the tensors that it becomes, parted by spaces. `#` is the layer's number.
    pub ggml: &'static str,
    pub operations: &'static [Operation],
    pub is_optional: bool,
    /// Whether it is a matrix that llama.cpp could multiply quantized, and that stays dense.
    pub is_sensitive: bool,
    /// What follows `name` in the name of its main tensor.
    ending: &'static str,
}

pub(super) const fn module(name: &'static str, ggml: &'static str) -> Rule {
    Rule { name, ggml, operations: &[], is_optional: false, is_sensitive: false, ending: ".weight" }
}

pub(super) const fn parameter(name: &'static str, ggml: &'static str) -> Rule {
    Rule { ending: "", ..module(name, ggml) }
}

impl Rule {
    pub const fn with(self, operations: &'static [Operation]) -> Self {
        Self { operations, ..self }
    }

    pub const fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    pub const fn sensitive(self) -> Self {
        Self { is_sensitive: true, ..self }
    }
}

/// A tensor's layer, and its name within that or else within the model.
pub(super) type Place = (Option<usize>, String);

/// What Gemma 4's vision tower clamps a module's inputs and outputs to.
const BOUNDS: [&str; 4] = [".input_min", ".input_max", ".output_min", ".output_max"];

/// The rule of a tensor, by the numbers of its part and within that, and the ending of its name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    layer: Option<usize>,
    part: usize,
    rule: usize,
    ending: &'static str,
}

impl Names {
    /// The rule of a tensor under transformers' name.
    pub fn rule_of(&self, place: &Place) -> Option<&'static Rule> {
        self.find(place).map(|found| self.rule(found).1)
    }

    /// Gives tensors their names and their arrangement in GGUF. `name_of` spells a place as the
    /// source would, for errors.
    pub fn export(
        &self,
        tensors: Vec<(Place, View)>,
        settings: &Config,
        layers: usize,
        name_of: impl Fn(&Place) -> String,
    ) -> Result<Vec<View>> {
        let (mut exported, mut found) = (Vec::new(), BTreeSet::new());
        for (place, view) in tensors {
            let unknown = || error!(Unsupported, "has no place in llama.cpp");
            let tensor = self.find(&place).ok_or_else(unknown).in_tensor(&view.name)?;
            let rule = self.rule(tensor).1;
            let misfit = misfit(&view);
            let views = (rule.operations.iter())
                .try_fold(vec![view], |views, operation| operation.apply(settings, views));
            for (mut view, name) in views.ok_or(misfit)?.into_iter().zip(rule.ggml.split(' ')) {
                view.offset += self.offset_of(rule);
                exported.push(view.named(in_layer(place.0, name) + tensor.ending));
            }
            found.insert(tensor);
        }
        self.check_whole(&found, layers, name_of).map(|()| exported)
    }

    /// The inverse of [`export`](Self::export).
    pub fn restore(
        &self,
        tensors: Vec<(Place, View)>,
        settings: &Config,
        layers: usize,
        name_of: impl Fn(&Place) -> String,
    ) -> Result<Vec<View>> {
        let mut found = BTreeMap::<_, BTreeMap<_, _>>::new();
        for ((layer, name), view) in tensors {
            let matches = self.candidates(layer).find_map(|tensor| {
                let mut pieces = self.rule(tensor).1.ggml.split(' ');
                let stem = name.strip_suffix(tensor.ending)?;
                Some((tensor, pieces.position(|piece| piece == stem)?))
            });
            let unknown = || error!(Unsupported, "has no place in transformers");
            let (tensor, piece) = matches.ok_or_else(unknown).in_tensor(&view.name)?;
            found.entry(tensor).or_default().insert(piece, view);
        }
        found.retain(|&tensor, pieces| pieces.len() == self.rule(tensor).1.ggml.split(' ').count());
        self.check_whole(&found.keys().copied().collect(), layers, &name_of)?;

        let restore = |(tensor, pieces): (Match, BTreeMap<_, View>)| {
            let (rule, views) = (self.rule(tensor).1, Vec::from_iter(pieces.into_values()));
            let misfit = misfit(&views[0]);
            let views = (rule.operations.iter())
                .try_rfold(views, |views, operation| operation.undo(settings, views));
            let mut view = views.ok_or(misfit)?.remove(0);
            view.offset -= self.offset_of(rule);
            Ok(view.named(name_of(&self.place(tensor))))
        };
        found.into_iter().map(restore).collect()
    }

    fn parts(&self, layer: Option<usize>) -> &'static [Part] {
        if layer.is_some() { self.layer } else { self.outer }
    }

    fn rule(&self, tensor: Match) -> (&'static str, &'static Rule) {
        let (prefix, rules) = self.parts(tensor.layer)[tensor.part];
        (prefix, &rules[tensor.rule])
    }

    fn place(&self, tensor: Match) -> Place {
        let (prefix, rule) = self.rule(tensor);
        (tensor.layer, format!("{prefix}{}{}", rule.name, tensor.ending))
    }

    /// Every tensor that a layer may have.
    fn candidates(&self, layer: Option<usize>) -> impl Iterator<Item = Match> {
        self.parts(layer).iter().enumerate().flat_map(move |(part, (_, rules))| {
            rules.iter().enumerate().flat_map(move |(rule, Rule { ggml, ending, .. })| {
                let has_bias = self.biases.iter().any(|start| ggml.starts_with(start));
                let others = BOUNDS.into_iter().chain([".bias"]).filter(move |_| has_bias);
                [*ending].into_iter().chain(others).map(move |ending| Match {
                    layer,
                    part,
                    rule,
                    ending,
                })
            })
        })
    }

    fn find(&self, (layer, name): &Place) -> Option<Match> {
        self.candidates(*layer).find(|&tensor| {
            let (prefix, rule) = self.rule(tensor);
            name.strip_prefix(prefix).and_then(|rest| rest.strip_prefix(rule.name))
                == Some(tensor.ending)
        })
    }

    fn offset_of(&self, rule: &Rule) -> f32 {
        f32::from(self.offsets_norms && rule.ggml.ends_with("norm") && rule.ggml != "ssm_norm")
    }

    fn check_whole(
        &self,
        found: &BTreeSet<Match>,
        layers: usize,
        name_of: impl Fn(&Place) -> String,
    ) -> Result<()> {
        let begun: BTreeSet<_> = found.iter().map(|tensor| (tensor.layer, tensor.part)).collect();
        let is_missing = |tensor: &Match| {
            let rule = self.rule(*tensor).1;
            (tensor.part == 0 || begun.contains(&(tensor.layer, tensor.part)))
                && tensor.ending == rule.ending
                && !rule.is_optional
                && !found.contains(tensor)
        };
        let all = [None].into_iter().chain((0..layers).map(Some));
        let Some(missing) = all.flat_map(|layer| self.candidates(layer)).find(is_missing) else {
            return Ok(());
        };
        Err(error!(NotFound, "is missing, but {CONFIG_FILE} implies it"))
            .in_tensor(&name_of(&self.place(missing)))
    }
}

fn in_layer(layer: Option<usize>, name: &str) -> String {
    match layer {
        Some(layer) if name.contains('#') => name.replace('#', &layer.to_string()),
        Some(layer) => format!("blk.{layer}.{name}"),
        None => name.into(),
    }
}

fn misfit(view: &View) -> Error {
    error!(Shape, "has shape {:?}, which does not fit {CONFIG_FILE}", view.shape)
        .in_tensor(&view.name)
}

/// Splits a name such as `layers.3.mlp.up_proj.weight`, if it starts with one of `prefixes`.
pub(super) fn place_of(name: &str, prefixes: &[&str]) -> Place {
    let numbered = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)?.split_once('.'));
    let in_layer = numbered.and_then(|(layer, rest)| Some((layer.parse().ok()?, rest)));
    in_layer.map_or((None, name.into()), |(layer, rest)| (Some(layer), rest.into()))
}
