//! Converts MoE experts from one storage [`ExpertForm`] to another (split, stack, fuse, transpose), by
//! way of one stack per projection. Only views change; no values are read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::block::ExpertBlock;
use super::form::{ExpertForm, Gate};
use crate::error::{Locate, Result, ensure, error};
use crate::family::decoder::bias_of;
use crate::family::{Config, Family, Role, View};

/// Gives each block of experts the form that `choose` names for it, if it names one.
pub(crate) fn reform(
    config: &Config,
    mut views: Vec<View>,
    choose: impl Fn(&ExpertBlock, &[View]) -> Option<ExpertForm>,
) -> Result<Vec<View>> {
    let biases = views.iter().filter(|view| view.name.ends_with("bias"));
    let biases = biases.map(|view| (&*view.name, view)).collect();
    let mut builder = StackBuilder { config, views: &views, biases, taken: HashSet::new() };
    let mut made = Vec::new();
    for block in ExpertBlock::among(&views, Family::of_text(config).experts) {
        if let Some(form) = choose(&block, &views).filter(|&form| form != block.form) {
            let stacks = builder.stacks(&block);
            let written = stacks.and_then(|stacks| stacks.in_form(&block.prefix, form));
            made.extend(written.in_tensor(&views[block.up[0]].name)?);
        }
    }
    let taken = builder.taken;
    views.retain(|view| !taken.contains(&view.name));
    views.append(&mut made);
    Ok(views)
}

struct Stacks {
    gate: Option<Stack>,
    up: Stack,
    down: Stack,
}

/// One projection of all experts, as the rows of one expert after another.
struct Stack {
    experts: usize,
    weight: View,
    bias: Option<View>,
}

/// Gathers the tensors of MoE blocks into stacks, and records which it has taken.
struct StackBuilder<'a> {
    config: &'a Config,
    views: &'a [View],
    biases: HashMap<&'a str, &'a View>,
    taken: HashSet<Arc<str>>,
}

impl StackBuilder<'_> {
    fn stacks(&mut self, block: &ExpertBlock) -> Result<Stacks> {
        let up = self.stack(block, &block.up)?;
        let down = self.stack(block, &block.down)?;
        let chunk_rows = match block.form.gate {
            Gate::FirstHalf => up.outputs() / 2,
            Gate::EvenRows => 1,
            Gate::Apart(_) | Gate::Flat(_) => {
                let gate = (!block.gate.is_empty()).then(|| self.stack(block, &block.gate));
                return Ok(Stacks { gate: gate.transpose()?, up, down });
            }
        };
        Ok(Stacks { gate: Some(up.half(0, chunk_rows)), up: up.half(1, chunk_rows), down })
    }

    fn stack(&mut self, block: &ExpertBlock, tensors: &[usize]) -> Result<Stack> {
        let weights: Vec<_> = tensors.iter().map(|&tensor| &self.views[tensor]).collect();
        let biases = weights.iter().filter_map(|weight| self.biases.get(&*bias_of(&weight.name)));
        let biases: Vec<_> = biases.copied().collect();
        self.taken.extend(weights.iter().chain(&biases).map(|view| view.name.clone()));

        let axis = block.input_axis(tensors[0]);
        let (experts, weight) = match block.form.gate {
            Gate::Flat(_) => self.unflatten(weights[0], axis)?,
            _ if block.form.is_one_by_one() => (weights.len(), concatenated(&weights, axis)?),
            _ => (weights[0].shape[0], concatenated(&weights, axis)?),
        };
        let Some(first) = biases.first() else { return Ok(Stack { experts, weight, bias: None }) };
        ensure!(
            biases.len() == weights.len()
                && biases.iter().all(|bias| bias.shape == first.shape)
                && biases.len() * first.len() == weight.geometry().rows(),
            Shape,
            "the biases of its experts, such as `{}`, do not fit their weights",
            first.name
        );
        Ok(Stack { experts, weight, bias: Some(concatenated(&biases, first.shape.len())?) })
    }

    fn unflatten(&self, flat: &View, axis: usize) -> Result<(usize, View)> {
        let experts =
            self.config.get("ffn_config")["moe_num_experts"].as_u64().unwrap_or(0) as usize;
        let &[rows, columns] = &flat.shape[..] else { unreachable!("a flat block has matrices") };
        let stack = rows.is_multiple_of(experts).then(|| [experts, rows / experts, columns]);
        let stack = stack.and_then(|shape| flat.clone().reshaped(&shape, axis + 1));
        let stack = stack
            .ok_or_else(|| error!(Shape, "cannot be split into the config's {experts} experts"))?;
        Ok((experts, stack))
    }
}

/// The rows of views of one shape, one view after another.
fn concatenated(views: &[&View], axis: usize) -> Result<View> {
    let rows = views.iter().map(|&view| view.clone().along(axis)).collect::<Option<Vec<_>>>();
    let rows = rows
        .ok_or_else(|| error!(Shape, "its experts have their inputs along an unexpected axis"))?;
    Ok(View::interleave(&rows, rows[0].geometry().rows()))
}

impl Stacks {
    fn in_form(self, prefix: &str, form: ExpertForm) -> Result<Vec<View>> {
        let Self { gate, up, down } = self;
        let mut named = Vec::new();
        if let Gate::Apart(name) | Gate::Flat(name) = form.gate {
            named.extend(gate.map(|gate| (name, gate)));
            named.push((form.up, up));
        } else {
            let gate = gate.ok_or_else(|| {
                error!(Unsupported, "its experts have no gate projections to fuse")
            })?;
            let chunk_rows = if form.gate == Gate::FirstHalf { up.outputs() } else { 1 };
            named.push((form.up, gate.fused(&up, chunk_rows)?));
        }
        named.push((form.down, down));
        Ok(named.iter().flat_map(|(name, stack)| stack.in_form(prefix, name, form)).collect())
    }
}

impl Stack {
    fn outputs(&self) -> usize {
        self.weight.geometry().rows() / self.experts
    }

    fn half(&self, part: usize, chunk_rows: usize) -> Self {
        let select_rows = |view: &View| view.deinterleave(part, 2, chunk_rows);
        Self {
            experts: self.experts,
            weight: select_rows(&self.weight),
            bias: self.bias.as_ref().map(select_rows),
        }
    }

    fn fused(self, up: &Self, chunk_rows: usize) -> Result<Self> {
        ensure!(
            self.bias.is_some() == up.bias.is_some(),
            Shape,
            "cannot fuse its experts' gate and up projections: only one of them has biases"
        );
        let merge = |gate, up: &View| View::interleave(&[gate, up.clone()], chunk_rows);
        let bias = self.bias.zip(up.bias.as_ref()).map(|(gate, up)| merge(gate, up));
        Ok(Self { experts: self.experts, weight: merge(self.weight, &up.weight), bias })
    }

    fn in_form(&self, prefix: &str, name: &str, form: ExpertForm) -> Vec<View> {
        let experts = self.experts;
        let outputs = self.outputs();
        if form.is_one_by_one() {
            let expert = |number: usize| {
                let select_rows = |view: &View| view.deinterleave(number, experts, outputs);
                let bias =
                    self.bias.as_ref().map(|bias| select_rows(bias).in_shape(vec![outputs], 1));
                let name = format!("{prefix}{}", name.replace('#', &number.to_string()));
                module(name, select_rows(&self.weight), bias)
            };
            return (0..experts).flat_map(expert).collect();
        }
        let inputs = self.weight.geometry().row_len;
        let is_flat = matches!(form.gate, Gate::Flat(_));
        let mut weight = match form.is_transposed || is_flat && name == form.down {
            true => self.weight.clone().in_shape(vec![experts, inputs, outputs], 1),
            false => self.weight.clone().in_shape(vec![experts, outputs, inputs], 2),
        };
        if is_flat {
            weight = weight.flattened();
        }
        let bias = self.bias.clone().map(|bias| bias.in_shape(vec![experts, outputs], 2));
        module(format!("{prefix}{name}"), weight, bias).collect()
    }
}

fn module(name: String, mut weight: View, bias: Option<View>) -> impl Iterator<Item = View> {
    weight.role = Role::Expert { axis: weight.axis };
    let bias = bias.map(|bias| bias.named(bias_of(&name)));
    [weight.named(name)].into_iter().chain(bias)
}
