//! Finds each MoE block's experts among a model's tensors, and their [`ExpertForm`], by names and shapes.

use std::collections::HashMap;

use super::form::{ExpertForm, Gate};
use crate::family::View;

/// The experts of one MoE block. Each projection lists tensor indices: one per expert, or one
/// stack.
#[derive(Clone, Debug)]
pub(crate) struct ExpertBlock {
    /// The common prefix of the block's tensor names.
    pub prefix: String,
    pub form: ExpertForm,
    pub(super) gate: Vec<usize>,
    pub(super) up: Vec<usize>,
    pub(super) down: Vec<usize>,
}

struct Lookup<'a> {
    shapes: Vec<&'a [usize]>,
    /// Names without their last number are few, however many experts there are.
    by_affixes: HashMap<Affixes<'a>, HashMap<&'a str, usize>>,
}

/// What stands before and after the last part of a name that is a number.
type Affixes<'a> = (&'a str, &'a str);

/// Splits a name around its last number. A name without one is returned whole, with empty affixes.
fn split_at_number(name: &str) -> (Affixes<'_>, &str) {
    let mut end = name.len();
    for part in name.rsplit('.') {
        let start = end - part.len();
        if !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()) {
            return ((&name[..start], &name[end..]), part);
        }
        end = start.saturating_sub(1);
    }
    (("", ""), name)
}

impl ExpertBlock {
    /// The blocks among tensors with these names and shapes.
    pub fn all<'a>(
        tensors: impl Iterator<Item = (&'a str, &'a [usize])>,
        published: ExpertForm,
    ) -> Vec<Self> {
        let mut lookup = Lookup { shapes: Vec::new(), by_affixes: HashMap::new() };
        let mut firsts = Vec::new();
        for (tensor, (name, shape)) in tensors.enumerate() {
            let (affixes, number) = split_at_number(name);
            lookup.shapes.push(shape);
            lookup.by_affixes.entry(affixes).or_default().insert(number, tensor);
            if number == "0" || !affixes.0.ends_with("experts.") {
                firsts.push(name);
            }
        }
        let mut blocks = Vec::new();
        for form in ExpertForm::ALL {
            let first = form.up.replace('#', "0");
            let prefixes = firsts.iter().filter_map(|name| name.strip_suffix(&first));
            let prefixes = prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.'));
            blocks.extend(
                prefixes.filter_map(|prefix| lookup.block(prefix, form.refined(published))),
            );
        }
        blocks
    }

    pub fn among(views: &[View], published: ExpertForm) -> Vec<Self> {
        Self::all(views.iter().map(|view| (&*view.name, &*view.shape)), published)
    }

    /// The tensors of the gate, up and down projections.
    pub fn projections(&self) -> [&[usize]; 3] {
        [&self.gate, &self.up, &self.down]
    }

    pub fn tensors(&self) -> impl Iterator<Item = usize> {
        self.projections().into_iter().flatten().copied()
    }

    /// The input axis of one of its tensors.
    pub fn input_axis(&self, tensor: usize) -> usize {
        match self.form.gate {
            Gate::Flat(_) => usize::from(self.down != [tensor]),
            _ if self.form.is_one_by_one() || self.form.is_transposed => 1,
            _ => 2,
        }
    }

    /// The form in which transformers holds these experts in memory.
    pub fn fused_form(&self) -> ExpertForm {
        let has_gates = !self.gate.is_empty() || !matches!(self.form.gate, Gate::Apart(_));
        if has_gates { ExpertForm::FUSED } else { ExpertForm::UNGATED }
    }
}

impl Lookup<'_> {
    fn block(&self, prefix: &str, form: ExpertForm) -> Option<ExpertBlock> {
        let find = |name: &str| self.members(&format!("{prefix}{name}"), form);
        let gate = match form.gate {
            Gate::Apart(name) | Gate::Flat(name) => find(name),
            Gate::FirstHalf | Gate::EvenRows => Vec::new(),
        };
        let up = find(form.up);
        let down = find(form.down);
        let up_shape = self.common_shape(&up)?;
        let down_shape = self.common_shape(&down)?;
        let gates_fit =
            gate.is_empty() || gate.len() == up.len() && self.common_shape(&gate)? == up_shape;
        let is_transposed = orientation(form, up_shape, down_shape)?;
        let form = ExpertForm { is_transposed, ..form };
        (gates_fit && up.len() == down.len()).then(|| ExpertBlock {
            prefix: prefix.into(),
            form,
            gate,
            up,
            down,
        })
    }

    fn members(&self, name: &str, form: ExpertForm) -> Vec<usize> {
        let name = if form.is_one_by_one() { &name.replace('#', "0") } else { name };
        let (affixes, number) = split_at_number(name);
        let Some(members) = self.by_affixes.get(&affixes) else { return Vec::new() };
        if !form.is_one_by_one() {
            return members.get(number).copied().into_iter().collect();
        }
        (0..).map_while(|number: usize| members.get(&*number.to_string()).copied()).collect()
    }

    fn common_shape(&self, tensors: &[usize]) -> Option<&[usize]> {
        let shape = self.shapes[*tensors.first()?];
        let agree = tensors.iter().all(|&tensor| self.shapes[tensor] == shape);
        (agree && !shape.contains(&0)).then_some(shape)
    }
}

/// Whether matrices are transposed, or `None` if the shapes are not those of this form. Families
/// stack fused experts either way round, and only the two shapes together tell which.
fn orientation(form: ExpertForm, up: &[usize], down: &[usize]) -> Option<bool> {
    let ups_in_down = match form.gate {
        Gate::Flat(_) => return (up.len() == 2 && up == down).then_some(false),
        Gate::Apart(_) => 1,
        Gate::FirstHalf | Gate::EvenRows => 2,
    };
    let experts = if form.is_one_by_one() { &[][..] } else { up.get(..1)? };
    let (&[a, b], &[c, d]) = (up.strip_prefix(experts)?, down.strip_prefix(experts)?) else {
        return None;
    };
    if [a, b] == [ups_in_down * d, c] {
        return Some(false);
    }
    ([a, b] == [d, ups_in_down * c]).then_some(true)
}
