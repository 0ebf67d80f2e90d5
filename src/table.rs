//! Plain-text tables with aligned columns, for the command line and the text of reports.

use std::fmt::{self, Display};

use unicode_width::UnicodeWidthStr;

use crate::error::Printable;

/// Escapes the control characters in untrusted text, such as a tensor name.
pub(crate) fn printable(text: &str) -> String {
    Printable(text).to_string()
}

/// Formats a table. `rows` is iterated twice, to measure and to print, as it may be too large to
/// hold.
pub(crate) fn table(
    header: &[&str],
    rows: impl Iterator<Item = Vec<String>> + Clone,
) -> impl Display {
    let header: Vec<_> = header.iter().map(|&title| title.to_owned()).collect();
    let mut widths = vec![0; header.len()];
    let rows = [header].into_iter().chain(rows);
    for row in rows.clone() {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = printable(&cell).width().max(*width);
        }
    }
    fmt::from_fn(move |f| {
        for (number, row) in rows.clone().enumerate() {
            let mut line = String::from(if number == 0 { "" } else { "\n" });
            for (cell, width) in row.iter().map(|cell| printable(cell)).zip(&widths) {
                line.extend([&*cell, &" ".repeat(width - cell.width() + 2)]);
            }
            f.write_str(line.trim_end_matches(' '))?;
        }
        Ok(())
    })
}
