// On a phone, a tap enlarges a picture in place, and another shrinks it again.
document.addEventListener("click", ({ target }) => {
  if (target.matches("figure img, .explorer img")) target.parentNode.classList.toggle("enlarged");
});
