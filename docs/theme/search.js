// Lists the sections that hold every word of the query. hooks.py puts SECTIONS in front of this script.
function showResults(query, results) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const count = (text) => words.filter((word) => text.toLowerCase().includes(word)).length;
  const found = SECTIONS.filter(({ location, title, text }) => location.includes("#") && count(`${title} ${text}`) === words.length);
  found.sort((a, b) => count(b.title) - count(a.title));

  const articles = found.map(({ location, title, text }) => {
    const link = Object.assign(document.createElement("a"), { href: location, textContent: title });
    const start = Math.max(0, text.toLowerCase().indexOf(words[0]) - 60);
    const excerpt = Object.assign(document.createElement("p"), { textContent: `… ${text.slice(start, start + 200)} …` });
    const article = document.createElement("article");
    article.append(link, excerpt);
    return article;
  });
  results.replaceChildren(...(words.length && articles.length ? articles : ["No results."]));
}

const input = document.getElementById("mkdocs-search-query");
if (input) {
  const search = () => showResults(input.value, document.getElementById("mkdocs-search-results"));
  input.value = new URLSearchParams(location.search).get("q") ?? "";
  input.addEventListener("input", search);
  search();
}
