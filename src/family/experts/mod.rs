//! MoE experts: the forms that checkpoints store them in (one by one, stacked, gate and up fused),
//! how to detect a form, and how to convert between forms.

mod block;
mod form;
mod reform;

pub(crate) use block::ExpertBlock;
pub(crate) use form::ExpertForm;
pub(crate) use reform::reform;
