// Sphinx's default weights. It orders pages of equal score alphabetically, so one rule is added:
// a term in a page's title counts for more than a term in one of its headings.
var Scorer = {
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
  score: ([, title, , , score]) => {
    const query = new URLSearchParams(location.search).get("q") ?? "";
    return title.toLowerCase().includes(query.trim().toLowerCase()) ? score + 1 : score;
  },
};
