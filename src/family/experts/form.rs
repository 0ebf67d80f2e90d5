//! The forms in which checkpoints store a layer's MoE experts: one tensor per expert or stacked,
//! gate and up projections separate or fused, transposed or not.

const TRANSPOSED: &str = ", transposed";

/// How an MoE block stores its experts. Names follow the block's prefix; `#` is an expert's index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpertForm {
    pub(super) gate: Gate,
    pub(super) up: &'static str,
    pub(super) down: &'static str,
    /// Each matrix is `[in, out]`.
    pub(super) is_transposed: bool,
}

/// Where the gate projection is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gate {
    /// In a tensor of its own, if the model has gates at all.
    Apart(&'static str),
    /// In the first half of each matrix of `up`.
    FirstHalf,
    /// In the even rows of `up`.
    EvenRows,
    /// In a tensor of its own, with all experts concatenated into one matrix per projection, as in
    /// DBRX. Only `down` is transposed.
    Flat(&'static str),
}

macro_rules! apart {
    ($module:literal, $gate:literal, $up:literal, $down:literal) => {
        ExpertForm {
            gate: Gate::Apart(concat!($module, $gate, ".weight")),
            up: concat!($module, $up, ".weight"),
            down: concat!($module, $down, ".weight"),
            is_transposed: false,
        }
    };
}

impl ExpertForm {
    pub const ONE_BY_ONE: Self = apart!("experts.#.", "gate_proj", "up_proj", "down_proj");
    pub const NUMBERED: Self = apart!("experts.#.", "w1", "w3", "w2");
    pub const STACKED: Self = apart!("experts.", "gate_proj", "up_proj", "down_proj");
    pub const SWITCH_MLP: Self = apart!("switch_mlp.", "gate_proj", "up_proj", "down_proj");
    pub const SWITCH_FC: Self = apart!("switch_mlp.", "gate", "fc1", "fc2");
    pub const SWITCH_GLU: Self = apart!("experts.switch_glu.", "gate_proj", "up_proj", "down_proj");
    pub const GGML: Self = apart!("ffn_", "gate_exps", "up_exps", "down_exps");
    pub const GGML_FUSED: Self = Self::fused("ffn_gate_up_exps.weight", "ffn_down_exps.weight");
    pub const FUSED: Self = Self::fused("experts.gate_up_proj", "experts.down_proj");
    pub const INTERLEAVED: Self = Self { gate: Gate::EvenRows, ..Self::FUSED.transposed() };
    pub const GRANITE: Self = Self::fused("input_linear.weight", "output_linear.weight");
    pub const ARIA: Self = Self::fused("experts.fc1.weight", "experts.fc2.weight").transposed();
    pub const DBRX: Self = Self {
        gate: Gate::Flat("experts.mlp.w1"),
        up: "experts.mlp.v1",
        down: "experts.mlp.w2",
        is_transposed: false,
    };
    /// [`FUSED`](Self::FUSED), for a model without gates.
    pub(super) const UNGATED: Self =
        Self { gate: Gate::Apart("experts.gate_proj"), up: "experts.up_proj", ..Self::FUSED };

    /// Every form that is detected. No two have the same name for `up`.
    pub(super) const ALL: [Self; 16] = [
        Self::ONE_BY_ONE,
        Self::NUMBERED,
        Self::STACKED,
        Self::SWITCH_MLP,
        Self::SWITCH_FC,
        Self::SWITCH_GLU,
        Self::GGML,
        Self::FUSED,
        Self::GRANITE,
        Self::ARIA,
        Self::DBRX,
        Self::UNGATED,
        apart!("moe.", "gate_proj", "up_proj", "down_proj"),
        Self::fused("experts.gate_up_proj.weight", "experts.down_proj.weight"),
        Self::GGML_FUSED,
        Self { gate: Gate::EvenRows, ..Self::fused("experts.w13_weight", "experts.w2_weight") },
    ];

    const fn fused(up: &'static str, down: &'static str) -> Self {
        Self { gate: Gate::FirstHalf, up, down, is_transposed: false }
    }

    pub const fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    pub fn is_transposed(self) -> bool {
        self.is_transposed
    }

    pub fn is_one_by_one(self) -> bool {
        self.up.contains('#')
    }

    /// Whether this form is how transformers holds experts in memory.
    pub fn is_fused(self) -> bool {
        [Self::FUSED, Self::UNGATED].contains(&self)
    }

    /// Takes the gate's position, which names cannot tell, from the family's published form.
    pub(super) fn refined(self, published: Self) -> Self {
        if self.up == published.up { Self { gate: published.gate, ..self } } else { self }
    }

    /// The form as text, which [`parse`](Self::parse) reads back.
    pub fn to_text(self) -> String {
        format!("{}{}", self.up, if self.is_transposed { TRANSPOSED } else { "" })
    }

    pub fn parse(text: &str, published: Self) -> Option<Self> {
        let up = text.strip_suffix(TRANSPOSED).unwrap_or(text);
        let form = Self::ALL.into_iter().find(|form| form.up == up)?;
        Some(Self { is_transposed: up != text, ..form.refined(published) })
    }
}
