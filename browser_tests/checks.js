// Layout checks that run in the page. Each returns a list that is empty if the page passes.
window.checks = {
  listOverflow() {
    const excess = document.documentElement.scrollWidth - document.documentElement.clientWidth;
    return excess > 0 ? [`${excess} px`] : [];
  },

  listBrokenImages() {
    return [...document.images].filter((image) => !image.naturalWidth).map((image) => image.src);
  },

  listUnrenderedFormulas() {
    const isRendered = (formula) =>
      formula.querySelector("math")?.getBoundingClientRect().width &&
      !formula.textContent.includes("\\");
    const unrendered = [...document.querySelectorAll(".math")].filter((f) => !isRendered(f));
    const prose = document.body.cloneNode(true);
    prose.querySelectorAll("pre, code, script, .math").forEach((element) => element.remove());
    const unparsed = prose.textContent.match(/\$\$.*|\\[a-z]+\{.*/g) ?? [];
    return [...unrendered.map((formula) => formula.textContent), ...unparsed];
  },

  // A figure is distorted, enlarged, or extends beyond a container that does not scroll.
  listMisshapenFigures() {
    const isMisshapen = (image) => {
      const { width, height } = image.getBoundingClientRect();
      const container = findScrollContainer(image) ?? image.closest("article");
      const isCutOff = width > container.clientWidth + 1 && container.tagName === "ARTICLE";
      const isEnlarged = width > (parseFloat(image.style.width) || image.naturalWidth) + 1;
      const expectedHeight = (width * image.naturalHeight) / image.naturalWidth;
      return isCutOff || isEnlarged || Math.abs(height - expectedHeight) > 2;
    };
    return [...document.querySelectorAll("article img")].filter(isMisshapen).map((i) => i.src);
  },

  listClippedTables() {
    const clipped = [];
    for (const table of document.querySelectorAll("article table")) {
      const container = findScrollContainer(table) ?? table.closest("article");
      const excess = Math.max(table.scrollWidth, table.offsetWidth) - container.clientWidth;
      if (excess > 1) clipped.push(`${excess} px: ${describeTable(table)}`);
    }
    return clipped;
  },

  // Scrolled to its right edge, a table must show its header, its row labels and its last column.
  listTablesWithoutLabels() {
    const failed = [];
    for (const table of document.querySelectorAll("article table:has(tbody tr)")) {
      const container = findScrollContainer(table) ?? table.closest("article");
      container.scrollLeft = container.scrollWidth;
      const bounds = container.getBoundingClientRect();
      const row = table.querySelector("tbody tr");
      const label = row.firstElementChild.getBoundingClientRect();
      const last = row.lastElementChild.getBoundingClientRect();
      const isHeaderHidden = table.tHead && !table.tHead.offsetHeight;
      const isLabelHidden = label.left < bounds.left - 1;
      const isBelowLabel = last.top >= label.bottom - 1;
      const isCovered = row.cells.length > 1 && !isBelowLabel && last.right - label.right < 20;
      const isLastColumnHidden = last.right > bounds.right + 1 || isCovered;
      if (isHeaderHidden || isLabelHidden || isLastColumnHidden) failed.push(describeTable(table));
      container.scrollLeft = 0;
    }
    return failed;
  },

  measureFigures() {
    return [...document.querySelectorAll("article img")]
      .filter((image) => image.naturalWidth)
      .map((image) => [image.src, image.alt, image.getBoundingClientRect().width]);
  },
};

function findScrollContainer(element) {
  for (let node = element; node.tagName !== "ARTICLE"; node = node.parentElement) {
    const canScroll = ["auto", "scroll"].includes(getComputedStyle(node).overflowX);
    if (canScroll && node.scrollWidth > node.clientWidth) return node;
  }
  return null;
}

function describeTable(table) {
  return table.textContent.replace(/\s+/g, " ").slice(0, 100);
}
