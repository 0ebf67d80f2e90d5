//! What the numbers in a tensor's name say.

/// A tensor's name with `*` for every number, and without `.weight`: what all layers and experts
/// have in common.
///
/// ```
/// let kind = microscale::kind_of("model.layers.7.mlp.experts.12.up_proj.weight");
/// assert_eq!(kind, "model.layers.*.mlp.experts.*.up_proj");
/// ```
pub fn kind_of(name: &str) -> String {
    let parts = name.strip_suffix(".weight").unwrap_or(name).split('.');
    let parts = parts.map(|part| if number(part).is_some() { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}

/// The first number in a name.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(number)
}

fn number(part: &str) -> Option<usize> {
    part.parse().ok()
}
