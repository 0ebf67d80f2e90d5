//! Pairs the tensors of two checkpoints for `compare`, across different tensor names (GGUF, mlx-lm,
//! transformers) and fused or split experts.

use std::collections::{BTreeMap, HashMap};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::layout::{Model, Naming};
use crate::error::{Locate, Result, error};
use crate::family::modules::without_movable_prefix;
use crate::family::{Config, ExpertBlock, View, reform};
use crate::region::Region;

/// The tensors that two checkpoints have in common, and the names of the others.
pub(in crate::convert) struct Pairing {
    /// The common tensors, sorted by name.
    pub pairs: Vec<Pair>,
    pub only_in_reference: Vec<String>,
    pub only_in_candidate: Vec<String>,
}

/// Two views with the same shape and the same rows.
pub(in crate::convert) struct Pair {
    pub reference: View,
    pub candidate: View,
}

/// The part of a name by which tensors are paired.
type Key = fn(&str) -> &str;

struct Side<'a> {
    checkpoint: &'a Checkpoint,
    model: Model,
    views: Vec<View>,
}

impl Pairing {
    pub fn new(
        reference: &Checkpoint,
        candidate: &Checkpoint,
        is_wanted: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let mut base = Side::new(reference)?;
        let mut other = Side::new(candidate)?;
        let has_one_naming = base.model.naming == other.model.naming;
        let may_be_renamed =
            base.model.naming == Naming::Transformers && !base.has_names_of(&other);
        // A checkpoint whose names cannot be restored may still share some with the other.
        let mut obstacle = None;
        if !has_one_naming || may_be_renamed {
            let of_reference = base.restore().err();
            obstacle = other.restore().err().or(of_reference);
        }
        let is_named_alike = has_one_naming && base.shares_a_name_with(&other);
        // Engines disagree on what the names of a language model start with.
        let key: Key = if is_named_alike { |name| name } else { without_movable_prefix };

        let others = other.in_forms_of(&base, key)?.into_iter();
        let mut others: BTreeMap<_, _> =
            others.map(|view| (key(&view.name).to_owned(), view)).collect();
        let mut views = base.views;
        views.sort_by(|a, b| a.name.cmp(&b.name));
        if !views.iter().any(|view| others.contains_key(key(&view.name))) {
            let [first, second] = [reference, candidate].map(|side| side.path().display());
            return Err(obstacle.unwrap_or_else(|| {
                error!(InvalidArgument, "{first} and {second} have no tensor name in common")
            }));
        }

        let mut pairs = Vec::new();
        let mut only_in_reference = Vec::new();
        for view in views {
            match others.remove(key(&view.name)) {
                _ if !is_wanted(&view.name) => {}
                Some(other) => pairs.push(Pair::new(reference, view, candidate, other)?),
                None => only_in_reference.push(view.name.to_string()),
            }
        }
        let others = others.into_values().map(|view| view.name.to_string());
        let only_in_candidate = others.filter(|name| is_wanted(name)).collect();
        Ok(Self { pairs, only_in_reference, only_in_candidate })
    }
}

impl<'a> Side<'a> {
    fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let views = checkpoint.views();
        let model = Model::of(checkpoint, &views).in_file(checkpoint.path())?;
        Ok(Self { checkpoint, model, views })
    }

    fn has_names_of(&self, other: &Self) -> bool {
        other.views.iter().all(|view| self.checkpoint.find(&view.name).is_some())
    }

    fn shares_a_name_with(&self, other: &Self) -> bool {
        other.views.iter().any(|view| self.checkpoint.find(&view.name).is_some())
    }

    fn restore(&mut self) -> Result<()> {
        self.views = self.model.restore(self.checkpoint, self.views.clone())?;
        Ok(())
    }

    fn in_forms_of(self, reference: &Self, key: Key) -> Result<Vec<View>> {
        let blocks = ExpertBlock::among(&reference.views, reference.model.published_form());
        let forms: HashMap<_, _> =
            blocks.iter().map(|block| (key(&block.prefix), block.form)).collect();
        let config = self.model.config.as_ref().or(reference.model.config.as_ref());
        let choose = |block: &ExpertBlock, _: &[View]| forms.get(key(&block.prefix)).copied();
        reform(config.unwrap_or(&Config::default()), self.views, choose)
            .in_file(self.checkpoint.path())
    }
}

impl Pair {
    fn new(
        reference: &Checkpoint,
        view: View,
        candidate: &Checkpoint,
        other: View,
    ) -> Result<Self> {
        let tensor = reference.tensor_of(&view);
        let other_tensor = candidate.tensor_of(&other);
        if view.shape != other.shape {
            tensor.check_decodable().and(other_tensor.check_decodable())?;
            let misfit =
                error!(Shape, "has shape {:?}, but {:?} in the reference", other.shape, view.shape);
            return other_tensor.locate_error(Err(misfit));
        }
        // Only a dense tensor whose rows have not been moved can be viewed along the other's axis.
        let is_free = |view: &View, checkpoint: &Checkpoint| {
            view.whole().is_some() && checkpoint.dtype_of(view).is_some()
        };
        let pair = match is_free(&other, candidate) {
            true => other.with_rows_of(&view).map(|candidate| Self { reference: view, candidate }),
            false => {
                view.with_rows_of(&other).map(|reference| Self { reference, candidate: other })
            }
        };
        let crossed = || {
            error!(
                Unsupported,
                "has blocks along another axis than in the reference; dequantize one"
            )
        };
        other_tensor.locate_error(pair.ok_or_else(crossed))
    }

    pub fn regions(
        &self,
        reference: &Checkpoint,
        candidate: &Checkpoint,
    ) -> impl Iterator<Item = Region> + Send + use<> {
        let parts =
            reference.equal_parts(&self.reference).max(candidate.equal_parts(&self.candidate));
        let is_strided = |view: &View| view.sources()[0].geometry.inner != 1;
        if is_strided(&self.reference) { &self.reference } else { &self.candidate }.regions(parts)
    }
}
