//! The text that `microscale check` prints.

use std::collections::HashMap;
use std::fmt;

use crate::family::kind_of;
use crate::{Finding, Health};

/// Many findings of one kind share a line, unless it is printed with `{:#}`.
impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for (title, findings) in [("Damage", &self.damage), ("Warning", &self.warnings)] {
            lines.extend(
                folded(findings, f.alternate()).into_iter().map(|line| format!("{title:9}{line}")),
            );
        }
        if self.is_sound() {
            lines.push(format!("No damage was found. Tensors read: {}.", self.tensors));
        }
        f.write_str(&lines.join("\n"))
    }
}

/// One line per finding if there are few, or else one for the first of each kind.
fn folded(findings: &[Finding], lists_all: bool) -> Vec<String> {
    const FEW: usize = 20;
    if lists_all || findings.len() <= FEW {
        return findings.iter().map(Finding::to_string).collect();
    }
    let kind = |finding: &Finding| (finding.code, finding.tensor.as_deref().map(kind_of));
    let mut counts = HashMap::<_, usize>::new();
    findings.iter().for_each(|finding| *counts.entry(kind(finding)).or_default() += 1);
    let line = |finding: &Finding| match counts.remove(&kind(finding))? - 1 {
        0 => Some(finding.to_string()),
        more => Some(format!("{finding} (and {more} more of its kind)")),
    };
    findings.iter().filter_map(line).collect()
}
