//! The little XML that S3 needs: elements without attributes, and the five named entities.

/// `&` comes first, so that it is escaped first and unescaped last.
const ENTITIES: [(&str, &str); 5] = [
    ("&", "&amp;"),
    ("<", "&lt;"),
    (">", "&gt;"),
    ("\"", "&quot;"),
    ("'", "&apos;"),
];

/// An element around `children`, which are XML already.
pub(super) fn element(name: &str, children: &str) -> String {
    format!("<{name}>{children}</{name}>")
}

/// An element that holds `text`.
pub(super) fn leaf(name: &str, text: &str) -> String {
    let mut text = text.to_owned();
    for (plain, entity) in ENTITIES {
        if text.contains(plain) {
            text = text.replace(plain, entity);
        }
    }
    element(name, &text)
}

/// The text of every element called `name`, in order.
pub(super) fn texts(document: &str, name: &str) -> Vec<String> {
    let open = format!("<{name}>");
    let close = format!("</{name}>");
    document
        .split(open.as_str())
        .skip(1)
        .filter_map(|rest| rest.split_once(close.as_str()))
        .map(|(text, _)| unescape(text))
        .collect()
}

fn unescape(text: &str) -> String {
    ENTITIES
        .iter()
        .rev()
        .fold(text.to_owned(), |text, &(plain, entity)| {
            text.replace(entity, plain)
        })
}
