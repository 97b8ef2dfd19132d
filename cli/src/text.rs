//! Putting figures, and other people's text, on a terminal.

/// Whether it would move the cursor, change colours or reorder a line.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out the active characters.
pub fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// Escapes the active characters that JSON allows in a string, which are those from DEL on.
pub fn plain_json(json: &str) -> String {
    let escape = |c: char| format!("\\u{:04x}", u32::from(c));
    json.chars().map(|c| if is_active(c) && c != '\n' { escape(c) } else { c.into() }).collect()
}

/// As in "12.5 MB".
pub fn bytes(count: f64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| count >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}", count / size),
        None => format!("{count:.0} B"),
    }
}

/// As in "0-3,7". A long list is cut short.
pub fn runs(ranks: &[usize]) -> String {
    const SHOWN: usize = 6;
    let runs = ranks.chunk_by(|a, b| a + 1 == *b);
    let shown = runs.clone().take(SHOWN).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let rest = runs.skip(SHOWN).map(<[_]>::len).sum::<usize>();
    Vec::from_iter(shown.chain((rest > 0).then(|| format!("+{rest} more")))).join(",")
}

#[test]
fn json_keeps_its_meaning_and_loses_its_active_characters() {
    let label = ["é\u{9b}2J\u{7f}\u{202e}\x1b\n"];
    let json = plain_json(&serde_json::to_string_pretty(&label).unwrap());
    assert!(!json.chars().any(|c| is_active(c) && c != '\n'), "{json:?}");
    assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), label);
}
